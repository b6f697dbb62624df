"""The inputs that are fuzzed. Each function spoils one, and uses it as a program would."""

import json
import os
import re
import zlib
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import numpy as np

import streamflow as sf
from streamflow.video.decode import splitting
from streamflow.video.decode.reader import Reader
from streamflow.video.index import file_format, store
from streamflow.video.index.store import load_index
from streamflow.video.io.inputs import identity
from streamflow.video.io.storage import LocalFile
from tests.footage import make_video
from tests.fuzz.mutations import mutate_bytes, mutate_json, mutate_text
from tests.native.reading import read as read_rows
from tests.native.reading import through_pyav
from tests.video.kinds import KINDS

MP4S = ("h264.mp4", "hevc.mp4", "edit_list.mp4", "fragmented.mp4", "mpeg4.mp4", "variable_rate.mp4", "alpha.mov")
STREAMS = ("h264.mp4", "open_gop.mp4", "hevc.mp4", "av1.mp4", "vp8.webm", "vp9.webm", "h264.ts", "h264.h264")
STREAMS += (
    "hevc_layers.mp4",
    "h264.mkv",
    "h264.flv",
    "mpeg2.mpg",
    "mpeg4.avi",
    "mjpeg.avi",
    "vp8.ogg",
    "yuv420p10le.mp4",
)
INDEXED = ("h264.mp4", "hevc.mp4", "vp9.webm", "h264.ts", "mpeg4.avi", "mjpeg.avi")
TABLES = (
    rb"mvhd|tkhd|elst|mdhd|hdlr|stsd|avcC|hvcC|pasp|stts|ctts|stss|stsc|stsz|stco|sgpd|sbgp|trex|tfhd|tfdt|trun|tfra"
)
MANIFESTS = {
    "a.csv": 'path,label,start_s,end_s\na.mp4,cat,0,0.5\n"b.mp4",dog,00:00:00.2,1\n',
    "a.tsv": "video\tlabel\tstart_frame\tend_frame\na\t0\t2\t20\nb\t1\t0\t9\n",
    "a.txt": "# a comment\na.mp4 3\nb.mp4 5\n",
    "dali.txt": "a.mp4 0 0.1 0.9\nb.mp4 1 0.2 0.8\n",
    "a.json": '[{"path": "a.mp4", "label": [1, 2]}, {"path": "b.mp4", "label": [0, 3], "end_s": 0.5}]',
    "a.jsonl": '{"streamflow_manifest": 1, "classes": ["cat", "dog"]}\n{"path": "a.mp4", "label": "dog"}\n'
    '{"path": "b.mp4", "label": "cat", "start_frame": 3, "end_frame": 20}\n',
}
_MOST_PIXELS_UNRESIZED = 2**22  # a header may state a huge frame that is within the limits


def mp4_tables(draw):
    data = sound(name := draw.choice(MP4S)).read_bytes()
    starts = [found.start() - 4 for found in re.finditer(TABLES, data)]
    spans = [
        (at, min(at + most, len(data))) for at in starts for most in (24, max(8, int.from_bytes(data[at : at + 4])))
    ]
    read(written(name, mutate_bytes(data, draw, spans)), draw)


def bitstream_headers(draw):
    path = sound(name := draw.choice(STREAMS))
    data, index = path.read_bytes(), load_index(path)
    starts = [at for at in index.packets.offsets.tolist() if at >= 0]
    packets = [(at, min(at + 48, len(data))) for at in starts]
    settings = data.find(extradata := index.decoder.extradata) if index.decoder.extradata else -1
    first = [(settings, settings + min(len(extradata), 128))] if settings >= 0 else packets[:1]
    read(written(name, mutate_bytes(data, draw, draw.choice((first, packets, packets)))), draw)


def av1_headers(draw):
    """A frame that plain decoding gives with no sign of damage is the same when other frames are left out."""
    data, packets = (path := sound("av1.mp4")).read_bytes(), load_index(path).packets
    spans = [
        (at, at + min(size, 12)) for at, size in zip(packets.offsets.tolist(), packets.sizes.tolist(), strict=True)
    ]
    path, size = written("av1.mp4", mutate_bytes(data, draw, spans)), (32, 48)
    with suppress(sf.VideoError), through_pyav(path) as plain, Reader(path) as reader:
        if plain.index.height * plain.index.width <= _MOST_PIXELS_UNRESIZED:
            numbers = range(draw.randrange(len(plain.index)), len(plain.index), draw.choice((2, 5, 8)))[:4]
            got, expected = (read_rows(each, numbers, size, final=draw.random() < 0.5) for each in (reader, plain))
            assert plain.met_damage or np.array_equal(got, expected)
    read(path, draw)


def indexes(draw):
    """The checksum is made to fit, or nothing would get past it."""
    original = sound(name := draw.choice(INDEXED))
    path = written(name, original.read_bytes())
    header, _, body = file_format.to_bytes(load_index(original), identity(path)).partition(b"\n")
    text, _, arrays = zlib.decompress(body).partition(b"\n")
    if draw.random() < 0.5:
        mutate_json(values := json.loads(text), draw)
        text = json.dumps(values).encode()
    else:
        arrays = mutate_bytes(arrays, draw, [(0, len(arrays))])
    if draw.random() < 0.1:
        header = header.replace(b"index %d" % file_format.FORMAT_VERSION, b"index 1")
    kept_index(path).write([header + b"\n" + zlib.compress(text + b"\n" + arrays)])
    read(path, draw)


def kept_index(path):
    with closing(LocalFile(str(path))) as file:
        return store.kept_index(file)


def manifests(draw):
    videos = [str(each) for each in dataset()]
    name = draw.choice(list(MANIFESTS))
    (path := Path("dataset", name).absolute()).write_bytes(mutate_text(MANIFESTS[name].encode(), draw))
    with suppress(sf.UsageError):
        source = sf.clips(path, 2, sampling="random")
        if all(entry.path in videos for entry in source.videos):  # a spoilt path may name anything
            with source | sf.decode(executor="inline", on_error="skip") | sf.batch(2) as loader:
                for _ in loader:
                    json.dumps(loader.state_dict())


INPUTS = {each.__name__: each for each in (mp4_tables, bitstream_headers, av1_headers, indexes, manifests)}


def read(path, draw):
    splitting.LEAST_PIXELS = 1  # so that threads share these small files
    try:
        with sf.Video(path, threads=draw.choice((1, 1, 2))) as video:
            for _ in range(3 * (video.height * video.width <= _MOST_PIXELS_UNRESIZED)):
                start = draw.randrange(min(len(video), 100))
                with suppress(sf.VideoError):
                    video.read(range(start, len(video), draw.choice((1, 5, 9)))[:6])
        source = sf.clips(path, 4, **draw.choice(({"stride": 3}, {"fps": 10})), sampling="random")
        decode = sf.decode(draw.choice(("rgb", "gray")), executor="inline", on_error="skip")
        with source | decode | sf.resize(32, 48) as loader:
            list(loader)
    except sf.VideoError as error:
        assert error.path == str(path)
    finally:
        Path(kept_index(path).path).unlink(missing_ok=True)
        path.unlink()


def written(name, data):
    """Return a file that no earlier one can be taken for."""
    (path := Path(f"{os.urandom(8).hex()}-{name}").absolute()).write_bytes(data)
    return path


@cache
def sound(name):
    path = Path("sound", name, name).absolute()
    return path if path.exists() else KINDS[name].make(path)


@cache
def dataset():
    return [make_video(Path("dataset", name).absolute()) for name in ("a.mp4", "b.mp4")]
