"""Reads what was written as a player would, with none of streamflow's own code."""

import shutil
import subprocess

import av
import numpy as np

from tests.footage import frame_numbers

# Before FFmpeg 8.1, a closed file stays in fragments, and its header has no count of frames.
COUNTED = av.library_versions["libavformat"] >= (62, 12)


def play(path):
    """Return the number and the time of each frame. If there is an `ffmpeg` command, it must find no fault either."""
    with av.open(str(path)) as container:
        frames = [(frame.to_ndarray(format="rgb24"), frame.time) for frame in container.decode(video=0)]
    assert frames
    if ffmpeg := shutil.which("ffmpeg"):
        # At a steady rate, ffmpeg would complain of its own output.
        command = [ffmpeg, "-v", "error", "-xerror", "-i", f"file:{path}", "-vf", "setpts=N/TB", "-f", "null", "-"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL)
        assert (done.returncode, done.stderr) == (0, "")
    return frame_numbers(np.stack([picture for picture, _ in frames])), [time_s for _, time_s in frames]


def numbers_in(folder):
    return {str(path.relative_to(folder)): play(path)[0] for path in sorted(folder.rglob("*.mp4"))}
