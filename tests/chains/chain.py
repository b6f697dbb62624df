"""A chain as plain data, from which both the pipeline and its meaning are made."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from hypothesis import strategies as st

import streamflow as sf
from tests.chains.samples import Senseless, is_clips


class Meaning(NamedTuple):
    name: str
    generate: Callable
    options: dict[str, list]
    takes: Callable | None  # None for a source
    weight: int
    slow: bool


MEANINGS: dict[Callable, Meaning] = {}


def means(name, takes=None, weight=1, slow=False, **options):
    """Say that a generator `(samples, line, **options)` is what `sf.<name>` means for the samples that it `takes`.

    Each option has a list of values, simplest first, or a strategy. One that has a default may be left out.
    A stage that few others lead to, or that many could go wrong with, gets more `weight`, and is drawn more often.
    A `slow` one starts processes, and is drawn only in the long search.
    """

    def note(generate):
        MEANINGS[generate] = Meaning(name, generate, options, takes, weight, slow)
        return generate

    return note


def options_of(meaning):
    drawn = {
        key: st.sampled_from(values) if isinstance(values, list) else values for key, values in meaning.options.items()
    }
    parameters = inspect.signature(meaning.generate).parameters
    needed = {key for key in drawn if key in parameters and parameters[key].default is inspect.Parameter.empty}
    optional = {key: values for key, values in drawn.items() if key not in needed}
    return st.fixed_dictionaries({key: drawn[key] for key in sorted(needed)}, optional=optional)


@dataclass(frozen=True)
class Step:
    meaning: Callable
    options: dict[str, Any]

    @property
    def name(self):
        return MEANINGS[self.meaning].name

    def __repr__(self):
        shown = (f"{key}={getattr(value, '__name__', None) or repr(value)}" for key, value in self.options.items())
        return f"{self.name}({', '.join(shown)})"


@dataclass
class Line:
    """What the generators of one rank's epoch share."""

    steps: tuple[Step, ...]
    rank: int
    world: int
    epoch: int
    at: int = 0  # the step that is running
    seed: str = ""
    slots: int | None = None
    consecutive: bool = False  # each clip of a video goes on where the last ended
    ordered: bool = True
    has_length: bool = True
    may_fall_short: bool = False  # of its length, by plain items that were skipped
    has_state: bool = True
    exact_pixels: bool = True
    rows_skipped: bool = False  # out of batches, which became shorter
    one_size: bool = True  # or else padding may have the size of any video

    def before(self, *names, **options):
        """Return the earlier steps that have one of these names, and these options."""
        return [
            step for step in self.steps[: self.at] if step.name in names and options.items() <= step.options.items()
        ]


@dataclass(frozen=True)
class Way:
    """How a chain is run. None of it may change the items."""

    executors: tuple = ("thread",)  # taken in turn by the stages that have one
    workers: int | str = 1
    settings: dict[str, Any] = field(default_factory=dict)  # for `configure`
    on_own_loop: bool = False
    pickled: bool = False


@dataclass(frozen=True)
class Chain:
    steps: tuple[Step, ...]
    world: int = 1

    def expect(self, rank=0, epoch=0, *, only=None):
        """Return the samples of a rank's epoch, and its `Line`. With `only`, the source stops after so many."""
        line, samples = Line(self.steps, rank, self.world, epoch), None
        for line.at, step in enumerate(self.steps):
            meaning = MEANINGS[step.meaning]
            if samples is None:
                samples = list(islice(meaning.generate(line, **step.options), only))
            elif all(map(meaning.takes, samples)):
                samples = list(meaning.generate(samples, line, **step.options))
            else:
                raise Senseless(f"{step} can't take these items")
        if self.world == 1:
            line.may_fall_short |= not all(sample.real or is_clips(sample.value) for sample in samples)
            samples = [sample for sample in samples if sample.real or is_clips(sample.value)]
        return samples, line

    def build(self, rank, way, pool=None):
        pipeline, turn = None, 0
        for step in self.steps:
            make = getattr(sf, step.name)
            options = {key: it.make(step.options) if hasattr(it, "make") else it for key, it in step.options.items()}
            parameters = inspect.signature(make).parameters
            if pipeline is None and self.world > 1:
                options["shard"] = rank, self.world
            if "workers" in parameters:
                options["workers"] = way.workers
            if "executor" in parameters and not step.options.get("fn", make).__name__.endswith("_later"):
                executor, turn = way.executors[turn % len(way.executors)], turn + 1
                options["executor"] = pool if executor == "pool" else executor
            pipeline = make(**options) if pipeline is None else pipeline | make(**options)
        for key, value in way.settings.items():
            pipeline.configure(**{key: value})
        return pipeline

    def __repr__(self):
        return " | ".join(map(repr, self.steps)) + (f" on {self.world} ranks" if self.world > 1 else "")
