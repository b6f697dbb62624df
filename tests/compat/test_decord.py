"""Our look-alike beside the real decord."""

import io
from pathlib import Path

import pytest

from streamflow.compat import decord as ours
from tests.compat.beside import assert_alike
from tests.compat.conftest import KINDS
from tests.conftest import need_module


@pytest.fixture(scope="module")
def check(files):
    libraries = vars(need_module("decord")), vars(ours)
    return lambda program, **names: assert_alike(program, *libraries, io=io, Path=Path, files=files, **names)


READS = """
    len(r), r._num_frame, r.get_avg_fps(), r.get_key_indices()
    r[0].asnumpy(), r[-1].asnumpy(), r[3:30:7].asnumpy(), r[7].shape, r[7].dtype
    r.get_batch([30, 2, 2, -1]).asnumpy(), r.get_batch(np.linspace(0, 39, 5)).asnumpy(), r.get_batch([]).shape
    r.get_batch(torch.tensor([4, 9])).asnumpy(), r.next().asnumpy()
    r.next().asnumpy(), r.skip_frames(3), r.next().asnumpy(), r.seek_accurate(17), r.next().asnumpy()
    r.seek(0), [frame.asnumpy() for frame in r]
    r.get_frame_timestamp(5), r.get_frame_timestamp([0, 9, -1]), r.get_frame_timestamp(range(len(r)))
""".strip().splitlines()


@pytest.mark.parametrize("name", KINDS)
def test_every_way_to_read_gives_the_same(check, files, name):
    for read in READS:
        check(f"[({read}) for r in [VideoReader(path, ctx=cpu(0), num_threads=1)]]", path=files[name], within=1e-6)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("size", ["width=50, height=30", "width=128, height=160", "width=40"])
def test_resizing_gives_the_same_pixels(check, files, name, size):
    check(f"VideoReader(path, {size}).get_batch([3, 20]).asnumpy()", path=files[name])


def test_a_file_object_and_the_bridge_to_torch_give_the_same(check, files):
    reader = "VideoReader(io.BytesIO(Path(files['plain.mp4']).read_bytes()))"
    check(f"bridge.set_bridge('torch'), {reader}[3], {reader}[:4], bridge.reset_bridge(), {reader}[3].asnumpy()")


@pytest.mark.parametrize(
    "mistake",
    [
        "VideoReader(files['gone'])",
        "VideoReader(files['page'])",
        "VideoReader(path)[40]",
        "VideoReader(path)[[1]]",
        "VideoReader(path).get_batch([1, -41])",
        "VideoReader(path).get_frame_timestamp(40)",
        "VideoReader(path).seek(40)",
        "VideoReader(path).skip_frames(0)",
        "(r := VideoReader(path))[-1], r.next()",
    ],
)
def test_a_mistake_raises_the_same_type(check, files, mistake):
    check(f"({mistake}, never_reached)", path=files["plain.mp4"])
