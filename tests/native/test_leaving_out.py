"""Frames that no wanted frame depends on are left out, and that changes no pixel."""

import random
import subprocess

import numpy as np
import pytest

from streamflow.video.decode.reader import Reader
from tests.conftest import need_program
from tests.footage import draw_frame, make_video
from tests.native.reading import NATIVE, read, through_pyav

FRAMES, SIZE = 70, (32, 48)
SVT = {
    "default": "",
    "film grain": "film-grain=20:film-grain-denoise=0",
    "three levels": "hierarchical-levels=3:keyint=25",
    "low delay": "pred-struct=1",
    "overlays": "enable-overlays=1",
    "open GOP": "irefresh-type=1:keyint=32",
    "screen": "scm=1",
}
OTHER_ENCODERS = {
    "libaom": "libaom-av1 -cpu-used 6",
    "libaom, film grain": "libaom-av1 -cpu-used 6 -aom-params film-grain-test=5",
    "libaom, few references": "libaom-av1 -cpu-used 6 -aom-params max-reference-frames=3",
    "libaom, resilient": "libaom-av1 -cpu-used 6 -error-resilience default",
    "libaom, tile groups": "libaom-av1 -cpu-used 6 -tiles 2x1 -aom-params num-tile-groups=2:sb-size=64",
    "libaom, hidden keyframes": "libaom-av1 -cpu-used 6 -g 20 -keyint_min 20 -aom-params fwd-kf-dist=16",
    "libaom, decoder model": "libaom-av1 -cpu-used 6 -aom-params timing-info=model",
    "libaom, timing": "libaom-av1 -cpu-used 6 -aom-params timing-info=constant:enable-order-hint=0",
    "rav1e": "librav1e -speed 10",
    "rav1e, switch frames": "librav1e -speed 10 -rav1e-params low_latency=true:switch_frame_interval=8",
}


def grainy(number, size):
    noise = np.random.default_rng(number).integers(-12, 12, (*size, 1))
    return (draw_frame(number, size) + noise).clip(0, 255).astype(np.uint8)


def svt_video(path, settings):
    options = {"preset": "10", "svtav1-params": f"lp=1:{settings}".strip(":")}
    return make_video(path, FRAMES, size=(64, 128), codec="libsvtav1", gop=161, options=options, draw=grainy)


def assert_reads_as_plain_decoding(path):
    with through_pyav(path) as plain:
        expected = read(plain, range(len(plain.index)), SIZE)
    chance, count = random.Random(0), len(expected)
    with Reader(path) as reader:
        for number in range(count):
            assert np.array_equal(read(reader, [number], SIZE, final=True), expected[[number]]), number
        for _ in range(40):  # half of these go on from the last
            start = chance.choice([min(reader.position + chance.randrange(9), count - 1), chance.randrange(count)])
            numbers = range(start, count, chance.choice([1, 2, 3, 8, 17]))[: chance.randint(1, 4)]
            assert np.array_equal(read(reader, numbers, SIZE, final=chance.random() < 0.3), expected[numbers]), numbers
        assert reader.decoding_path == NATIVE


@pytest.mark.parametrize("settings", SVT)
def test_av1_from_svt_reads_as_with_plain_decoding(settings, tmp_path):
    assert_reads_as_plain_decoding(svt_video(tmp_path / "a.mp4", SVT[settings]))


@pytest.mark.slow
@pytest.mark.parametrize("encoder", OTHER_ENCODERS)
def test_av1_from_other_encoders_reads_as_with_plain_decoding(encoder, tmp_path):
    frames = b"".join(grainy(number, (64, 128)).tobytes() for number in range(40))
    words = (
        f"-v error -f rawvideo -pix_fmt rgb24 -s 128x64 -i - -pix_fmt yuv420p -threads 1 -c:v {OTHER_ENCODERS[encoder]}"
    )
    subprocess.run([need_program("ffmpeg"), *words.split(), tmp_path / "a.mkv"], input=frames, check=True)
    assert_reads_as_plain_decoding(tmp_path / "a.mkv")


@pytest.mark.parametrize("layers", [0, 2, 3])
def test_hevc_leaves_out_what_its_highest_layer_does_not_need(layers, tmp_path):
    options = {"x265-params": f"log-level=none:pools=none:keyint=40:temporal-layers={layers}"}
    path = make_video(tmp_path / "a.mp4", FRAMES, codec="libx265", options=options, draw=grainy)
    assert_reads_as_plain_decoding(path)
    numbers = range(3, FRAMES, 8)
    with Reader(path) as reader, through_pyav(path) as pyav:
        assert np.array_equal(read(reader, numbers, SIZE), read(pyav, numbers, SIZE))
        assert max(reader.decoded, pyav.decoded) < 0.75 * FRAMES


@pytest.mark.parametrize("final", [True, False])
def test_most_av1_frames_between_the_wanted_ones_are_left_out(final, tmp_path):
    path, numbers = svt_video(tmp_path / "a.mp4", ""), range(3, FRAMES, 8)
    with Reader(path) as reader, through_pyav(path) as plain:
        assert np.array_equal(read(reader, numbers, SIZE, final=final), read(plain, numbers, SIZE, final=final))
        assert reader.decoded < plain.decoded / 2
