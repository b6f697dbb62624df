"""Hand-written multiprocessing: OpenCV workers write straight into a ring of shared NumPy batches."""

import _ring
import cv2
import numpy as np

CONVERSIONS = {"rgb": cv2.COLOR_BGR2RGB, "gray": cv2.COLOR_BGR2GRAY}
FULL_RANGE = ((np.arange(256) - 16) * 255 / 219).round().clip(0, 255).astype(np.uint8)


def open_video(path, workload):
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, workload.decoder_threads])
    if workload.color == "gray" and capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT) == cv2.VideoWriter.fourcc(*"I420"):
        # This gives the Y plane alone. OpenCV calls that unsupported, and can't tell its range: most video is limited.
        capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
    return capture


def build(workload):
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # or the Y plane costs a warning a frame
    open_files = {}  # slot: (path, capture, number of the next frame)

    def read(run, rows):
        path, capture, position = open_files.get(run.slot, (None, None, 0))
        if path != run.path:
            capture, position = open_video(run.path, workload), 0
        if position != run.indices[0]:
            capture.set(cv2.CAP_PROP_POS_FRAMES, position := run.indices[0])
        picture = None
        for clip, out in rows:
            for frame, index in zip(out, clip.indices, strict=True):
                while position <= index:
                    _ring.grab(capture, run.path)
                    position += 1
                picture = capture.retrieve(picture)[1]
                _ring.put(picture, frame, CONVERSIONS[workload.color] if picture.ndim == 3 else None)
                if picture.ndim == 2:
                    cv2.LUT(frame, FULL_RANGE, dst=frame)
        open_files[run.slot] = run.path, capture, position

    return _ring.batches(workload, read)
