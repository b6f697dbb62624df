"""A case is a pipeline, a way to read and stop it, and a fault, all drawn from a seed and a number."""

import random
from dataclasses import dataclass
from typing import NamedTuple

LENGTHS = (40, 13, 70, 3, 29, 55)  # of the videos, in frames
FILE_FAULTS = ("vanishing file", "replaced file", "overwritten file", "deadly file")
PARENT_FAULTS = ("killed parent", "ctrl-c ends the parent", "parent exits")
INTERRUPTIONS = ("cancellation", "ctrl-c", "close from a thread")
MOUNT_FAULTS = ("full /dev/shm", "full cache disk")
FAULTS = (
    "none",
    "killed worker",
    "failing stage",
    "few open files",
    "fork",
    *FILE_FAULTS,
    *PARENT_FAULTS,
    *INTERRUPTIONS,
    *MOUNT_FAULTS,
)
RAY_FAULTS = ("none", "killed worker", "failing stage", "fork", *FILE_FAULTS[:3], *INTERRUPTIONS)


class Step(NamedTuple):
    kind: str
    executor: str
    workers: int | str
    ordered: bool = True


@dataclass(frozen=True)
class Case:
    seed: int
    number: int
    fault: str
    source: str
    frames: int
    shuffle: bool
    shard: tuple[int, int] | bool
    head: Step  # decodes, or makes clips of numbers
    skip: bool
    cache: bool
    augment: bool
    steps: tuple[Step, ...]
    batch: int | None
    layout: str
    settings: dict
    reading: str
    stop: str
    moment: float  # when the fault strikes, as a share of the epoch
    stop_moment: float
    choice: int  # picks the victim, the signal or the error

    @property
    def ordered(self):
        return all(step.ordered for step in self.steps)

    @property
    def keeps_places(self):
        """Whether the other files' clips stay where they are when one file's length changes."""
        return self.source in ("random", "spaced")


def draw(seed, number, faults=FAULTS, *, on_ray=False):
    """Faults take turns, so that even a short soak meets each of them."""
    rng = random.Random(f"{seed}/{number}")
    fault = faults[number % len(faults)]
    needs_files = fault in (*FILE_FAULTS, "full cache disk")
    needs_process = fault in ("killed worker", "deadly file", "full /dev/shm", *PARENT_FAULTS)
    source = rng.choice(["sequential", "random", "spaced", "streams"] + ["numbers", "generator"] * (not needs_files))
    has_files = source not in ("numbers", "generator")
    shard = (rng.randrange(2), 2) if has_files and fault not in FILE_FAULTS and rng.random() < 0.2 else False

    def step(kind, ordered=True):
        executor = rng.choices(["thread", "process", "inline", "futures"], [5, 1.5, 2, 1])[0]
        return Step(
            kind, "ray" if on_ray and executor == "process" else executor, rng.choice([1, 2, 3, "auto"]), ordered
        )

    head = step("head")
    kinds = ["map", "async map", "stateful"] if source == "streams" else ["map", "async map", "filter"]
    kinds += ["flat_map"] * (source != "streams" and not shard)
    may_reorder = source != "streams" and fault not in FILE_FAULTS
    steps = [step(rng.choice(kinds), not may_reorder or rng.random() < 0.85) for _ in range(rng.randrange(3))]
    if fault == "failing stage":
        steps.insert(rng.randint(0, len(steps)), step("failing"))
    if on_ray or needs_process or (fault == "fork" and rng.random() < 0.6):
        head = head._replace(executor="ray" if on_ray else "process")
    stops = ["end"] if fault in (*FILE_FAULTS, *PARENT_FAULTS) else ["end", "end", "break", "drop", "resume"]
    return Case(
        seed,
        number,
        fault,
        source,
        frames=rng.choice([1, 4, 12]),
        shuffle=rng.random() < 0.5,
        shard=shard,
        head=head,
        skip=has_files and (fault == "deadly file" or rng.random() < 0.4),
        cache=has_files and (fault == "full cache disk" or rng.random() < 0.25),
        augment=rng.random() < 0.4,
        steps=tuple(steps),
        batch=rng.choice([None, 1, 3, 8]),
        layout=rng.choice(["BTHWC", "BCTHW", "TBCHW"]),
        settings={
            "prefetch": rng.choice([None, None, 1, 5]),
            "max_bytes": rng.choice([None, None, 1, 200_000]),
            "fuse": rng.random() < 0.8,
        },
        reading="async" if fault == "cancellation" else rng.choice(["for", "for", "async"]),
        stop=rng.choice(stops),
        moment=rng.random(),
        stop_moment=rng.random(),
        choice=rng.randrange(2**16),
    )
