"""The index of a folder of images: that of its first image, with a packet for each."""

import io
import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streamflow.errors import VideoError
from streamflow.video.index.model import PacketTable, VideoIndex
from streamflow.video.io.frame_folder import FRAME_FOLDER_RATE, FrameFolder
from streamflow.video.io.storage import FileObject, Storage


def index_frames(folder: FrameFolder, scan: Callable[[Storage], VideoIndex]) -> VideoIndex:
    if folder.stream:
        raise VideoError(folder.name, f"there is no video stream {folder.stream}: a folder of images has one.")
    if 0 in folder.sizes:
        raise VideoError(folder.name, f"its image {folder.files[folder.sizes.index(0)]} is empty.")
    name = os.path.join(folder.name, folder.files[0])
    first = scan(FileObject(name, io.BytesIO(folder.read(0, folder.sizes[0]))))
    numbers = np.arange(count := len(folder.files), dtype=np.int64)
    offsets, sizes = np.array(folder.offsets, np.int64), np.array(folder.sizes, np.int64)
    missing = folder.missing_numbers()
    return replace(
        first,
        times=numbers / FRAME_FOLDER_RATE,
        duration=count / FRAME_FOLDER_RATE,
        rate=FRAME_FOLDER_RATE,
        keyframes=numbers,
        decoder=replace(first.decoder, stateless=True, needs_first_packet=False),
        packets=PacketTable(offsets, sizes, np.ones(count, bool), numbers[:0], numbers, direct=True),
        frame_packets=numbers,
        key_packets=numbers,
        from_timestamps=True,
        losses=(f"{missing} of its numbered images are missing, and are not counted.",) if missing else (),
    )
