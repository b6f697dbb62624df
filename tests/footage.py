"""Small videos whose frames show their own number."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from streamflow.system import same_priority

GRID = 4  # the top three rows of cells hold 12 bits; the last row has colour and motion
BITS = 12
DARK, LIGHT = 40, 215
PIXEL_FORMATS = {"mjpeg": "yuvj420p", "gif": "rgb8", "png": "rgb24"}
CODEC_OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "18", "sc_threshold": "0", "b_strategy": "0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:frame-threads=1"},
    "libvpx": {"cpu-used": "8"},
    "libvpx-vp9": {"cpu-used": "8"},
    "libsvtav1": {"preset": "12"},
}


def draw_frame(number, size=(64, 96)):
    """Return an RGB picture of `size` (height, width) that shows `number`."""
    height, width = size
    rows, columns = np.ogrid[:height, :width]
    cell = rows * GRID // height * GRID + columns * GRID // width
    picture = np.repeat(np.where(number >> cell & 1, LIGHT, DARK)[..., None], 3, axis=2)
    phase = (columns + 2 * number) / width * 2 * np.pi + rows / height
    band = 128 + 70 * np.sin(phase[..., None] + np.array([0, 2, 4]))
    return np.where((cell < BITS)[..., None], picture, band).astype(np.uint8)


def frame_numbers(frames):
    """Return the number that each of `frames` (uint8 [T, H, W, C], 32×32 or larger) shows."""
    frames = np.asarray(frames)
    _, height, width, _ = frames.shape
    numbers = np.zeros(len(frames), int)
    for bit in range(BITS):
        row, column = divmod(bit, GRID)
        y, x = int((row + 0.5) * height / GRID), int((column + 0.5) * width / GRID)
        numbers |= (frames[:, y - 2 : y + 2, x - 2 : x + 2].mean(axis=(1, 2, 3)) > 128).astype(int) << bit
    return numbers.tolist()


@same_priority()
def make_video(
    path,
    frames=30,
    *,
    size=(64, 96),
    rate=25,
    codec="libx264",
    gop=12,
    start=0,
    pix_fmt=None,
    options=None,
    format=None,
    container_options=None,
    ticks=None,
    configure=None,
    draw=draw_frame,
):
    """Write a video whose frame n shows `start + n`, and return its path.

    `ticks` gives each frame's time in units of `1 / rate`. `configure` is called with the stream before encoding.
    `draw(number, size)` gives the pictures.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", format=format, container_options=container_options) as container:
        settings = {**CODEC_OPTIONS.get(codec, {}), **(options or {})}
        stream = container.add_stream(codec, rate=Fraction(rate).limit_denominator(1001), options=settings)
        encoder = stream.codec_context
        encoder.height, encoder.width = size
        encoder.pix_fmt = pix_fmt or PIXEL_FORMATS.get(codec, "yuv420p")
        encoder.gop_size, encoder.thread_count = gop, 1
        if configure:
            configure(stream)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(draw(start + number, size), format="rgb24")
            frame.pts = number if ticks is None else int(ticks[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
