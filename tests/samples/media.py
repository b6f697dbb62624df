"""Files with sound, depth, HDR or several streams."""

from fractions import Fraction

import av
import numpy as np

RATE = 25
BEEP_S = 0.01


def make_talkie(
    path,
    *,
    codec="aac",
    rate=48000,
    picture_from_s=0,
    sound_from_s=0,
    seconds=4,
    layout="stereo",
    video_codec=None,
    container_options=None,
    shown=None,
):
    """Write a video in which each 25th frame is white, from the 13th on, and a beep is loudest as it appears."""
    with av.open(str(path), "w", container_options=container_options) as container:
        video = container.add_stream(video_codec or ("libvpx" if path.suffix == ".webm" else "libx264"), rate=RATE)
        encoder = video.codec_context
        encoder.height, encoder.width, encoder.gop_size = 32, 48, 20
        if video_codec == "mjpeg":
            encoder.pix_fmt = "yuvj420p"
        if path.suffix == ".avi":
            encoder.max_b_frames = 0  # they would have the muxer delay the picture
        sound = container.add_stream(codec, rate=rate, layout=layout)
        since_flash = (np.arange(seconds * rate) / rate + sound_from_s - picture_from_s - 12 / RATE + 0.5) % 1 - 0.5
        wave = (0.6 * np.exp(-((since_flash / BEEP_S) ** 2)) * np.sin(2000 * np.pi * since_flash)).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(np.tile(wave, (sound.layout.nb_channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, round(sound_from_s * rate), Fraction(1, rate)
        packets = [*sound.encode(frame), *sound.encode(None)]
        for number in filter(shown or (lambda _: True), range(seconds * RATE)):
            picture = av.VideoFrame.from_ndarray(np.full((32, 48, 3), 255 * (number % RATE == 12), np.uint8), "rgb24")
            picture.pts = number + round(picture_from_s * RATE)
            packets += video.encode(picture)
        packets += video.encode(None)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def beep_time(samples, rate):
    """Return the middle of the one beep in `samples`, in seconds."""
    energy = np.square(samples, dtype=float)
    energy[energy < 1e-3] = 0
    return (energy * np.arange(len(energy))).sum() / energy.sum() / rate


def make_lossless(path, *streams, format="gray16le", configure=None):
    """Write each of `streams`, which are lists of arrays that `VideoFrame.from_ndarray` takes in `format`."""
    with av.open(str(path), "w") as container:
        made = [[av.VideoFrame.from_ndarray(array, format) for array in arrays] for arrays in streams]
        outputs = [container.add_stream("ffv1", rate=RATE) for _ in streams]
        for output, frames in zip(outputs, made, strict=True):
            output.height, output.width, output.pix_fmt = frames[0].height, frames[0].width, format
            if configure:
                configure(output.codec_context)
        for output, frames in zip(outputs, made, strict=True):
            for number, frame in enumerate(frames):
                frame.pts = number
                container.mux(output.encode(frame))
            container.mux(output.encode(None))
    return path
