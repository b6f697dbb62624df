"""`lerobot`: a sample for each row of a LeRobot dataset, in an order that is fixed before any is read."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.context import StageContext
from streamflow.engine.dealing import Dealing
from streamflow.engine.envelope import Envelope, Sample, hole
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.feeds import MemoryFeed
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError, check_count, check_positive
from streamflow.sources.lerobot.features import Feature, with_deltas
from streamflow.sources.lerobot.metadata import Metadata
from streamflow.sources.lerobot.request import RowRequest, video_of
from streamflow.sources.sharding import Shard, ShardOption, check_shard, describe_epoch, own_numbers, permutation
from streamflow.video.io.inputs import is_url, local_path
from streamflow.video.request import ClipRequest

_REMEMBERED_EPISODES = 4096


def lerobot(
    root: str | os.PathLike[str],
    *,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    episodes: Iterable[int] | None = None,
    tolerance_s: float = 1e-4,
    shuffle: bool = False,
    seed: int = 0,
    shard: ShardOption = "auto",
    name: str | None = None,
) -> Pipeline:
    """A source with a sample for each row of a LeRobot dataset, of version 2.1 or 3.0. It needs pyarrow.

    After `decode() | batch(n, layout="BTCHW") | to_device() | normalize()`, `batch.extras` is what LeRobot's own
    DataLoader gives: each feature under its key, `task`, and `{key}_is_pad` for each key that has deltas. Floats are
    float32 and whole numbers int64. A camera has no time axis in a batch if it has no deltas, or is a video with only
    one. Depth is float32 millimetres, which `resize` never blends and `normalize` leaves alone.

    `frames` is the first colour camera, always with its time axis, and `video_ids` are the episodes' numbers. Pixel
    stages, `cache` and `augment` apply to every camera, with the same random draws.

    A frame is found by its place in the episode, and never by the row's `timestamp`. If a video has as many frames as
    its episodes have rows, they are simply counted. Otherwise an episode starts at the frame nearest to its
    `from_timestamp`, and a row that has no frame raises `VideoError`, which `decode(on_error="skip")` turns into
    padding. `streamflow probe` lists such episodes before training.

    Rows and the images in them are copied into the cache folder as they are needed, since Parquet can't give a
    single row.

    Args:
        root: The dataset's folder, or a URL such as `hf://datasets/lerobot/pusht`. Add `@v2.1` for another revision.
        delta_timestamps: For some features, the seconds from the sample's row to each row that is wanted. Beyond
            either end of the episode its first or last row stands in, and `{key}_is_pad` is true.
        episodes: The numbers of the episodes to read, which come in the dataset's order. By default, all.
        tolerance_s: How far a delta may be from a whole number of rows.
        shuffle: Whether to mix all rows, anew in each epoch.
        seed: Decides the order, and each sample's random crop, flip and augmentation.
        shard: "auto" gives each rank of `torch.distributed` its share, `(rank, ranks)` says which, and False gives all.
        name: The name in stats and errors.
    """
    if not isinstance(root, str | os.PathLike) or not os.fspath(root):
        raise UsageError(f"root must be the folder or URL of a LeRobot dataset, not {root!r:.80}")
    options = bool(shuffle), check_count("seed", seed, least=0), check_shard(shard)
    metadata = Metadata(os.path.expanduser(local_path(root) or os.fspath(root)))
    features = with_deltas(
        metadata.features, delta_timestamps, metadata.fps, check_positive("tolerance_s", tolerance_s)
    )
    return Pipeline(LeRobot(metadata, metadata.choose(episodes), features, *options, name=name))


@dataclass(frozen=True, eq=False)
class LeRobot(Stage):
    kind = "lerobot"
    is_source = True

    metadata: Metadata
    chosen: NDArray[np.intp]  # positions in the list of episodes
    features: tuple[Feature, ...]
    shuffle: bool
    seed: int
    shard: ShardOption

    @property
    def _rows(self) -> int:
        return int(self.metadata.lengths[self.chosen].sum())

    @property
    def _cameras(self) -> tuple[Feature, ...]:
        return tuple(sorted((each for each in self.features if each.is_camera), key=lambda each: bool(each.depth)))

    def describe(self, spec: Spec) -> Spec:
        spec, colour = describe_epoch(spec, self.shard, self.seed), [each for each in self._cameras if not each.depth]
        return spec.but(
            item=ClipRequest,
            shape=(len(colour[0].steps or (0,)) if colour else 1, None, None, None),
            count=partial(Shard.of(spec).size, self._rows),
            remote=is_url(self.metadata.root),
            gaps="each sample of lerobot() stands alone. Use delta_timestamps for its neighbours",
            dealing=Dealing(),
        )

    def identity(self, output: Spec) -> dict[str, Any]:
        deltas = {feature.key: list(feature.steps) for feature in self.features if feature.steps}
        dataset = {"rows": self._rows, "dataset": self.metadata.fingerprint(self.chosen)}
        return dataset | {"delta_timestamps": deltas, "shuffle": self.shuffle, "seed": self.seed}

    def build(self, context: StageContext) -> list[Step]:
        envelopes = self._envelopes(context)
        return [MemoryFeed(context, lambda most: list(itertools.islice(envelopes, most)))]

    def _envelopes(self, context: StageContext) -> Iterator[Envelope]:
        seed, lengths, cameras = context.output.seed, self.metadata.lengths[self.chosen], self._cameras
        order, ends = permutation(self._rows, seed if self.shuffle else None), lengths.cumsum()
        shared = {"cameras": cameras, "columns": tuple(each for each in self.features if not each.is_camera)}
        episode_at = lru_cache(_REMEMBERED_EPISODES)(self.metadata.episode)
        for position, number in own_numbers(self._rows, context):
            if number is None:
                yield hole(position, ClipRequest("", first=False, ends_video=False))
                continue
            at = int(ends.searchsorted(row := order[number], "right"))
            episode = episode_at(self.chosen.item(at))
            place = row - ends.item(at) + episode.length
            request = RowRequest(
                video_of(episode, cameras[0]) if cameras else episode.table,
                video_id=episode.number,
                number=place,
                first=place == 0,
                ends_video=place == episode.length - 1,
                episode=episode,
                tasks=self.metadata.tasks,
                **shared,  # type: ignore[arg-type]
            )
            yield Envelope(request, position, time.monotonic(), Sample(seed=f"{seed}/{episode.number}/{place}"))
