"""Numbered videos with sound, and what a file holds."""

import av
import numpy as np

from tests.footage import frame_numbers, make_video


def make_sounding(path, frames, *, sound="aac", rate=25, **options):
    """The sound is a tone of 440 Hz, as long as the video."""
    silent = make_video(path.with_name(f"silent-{path.stem}.mp4"), frames, rate=rate, **options)
    with av.open(silent) as source, av.open(path, "w") as file:
        video, track = file.add_stream_from_template(source.streams[0]), file.add_stream(sound, 8000, layout="mono")
        tone = 9000 * np.sin(2 * np.pi * 440 * np.arange(8000 * frames // rate) / 8000)
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets:
            packet.stream = video
        for start in range(0, len(tone), 160):
            frame = av.AudioFrame.from_ndarray(tone[None, start : start + 160].astype(np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 8000, start
            packets += track.encode(frame)
        file.mux(sorted([*packets, *track.encode(None)], key=lambda packet: packet.dts * packet.time_base))
    return path


def numbers_in(*paths):
    numbers = []
    for path in paths:
        with av.open(path) as file:
            numbers += frame_numbers([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    return numbers


def packets_in(kind, *paths):
    packets = []
    for path in paths:
        with av.open(path) as file:
            packets += [bytes(packet) for packet in file.demux(**{kind: 0}) if packet.size]
    return packets


def tone_in(path):
    """Return the pitch of a file's sound, and its seconds."""
    with av.open(path) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)]).astype(float)
    return np.abs(np.fft.rfft(samples)).argmax() * 8000 / len(samples), len(samples) / 8000
