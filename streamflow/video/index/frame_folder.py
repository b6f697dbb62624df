"""The index of a folder of images: that of its first image, with a packet for each."""

import os
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

import numpy as np

from streamflow.errors import VideoError
from streamflow.video.index.model import PacketTable, VideoIndex
from streamflow.video.io.frame_folder import FRAME_FOLDER_RATE, ImageSeries
from streamflow.video.io.storage import Storage
from streamflow.video.io.uploads import BytesFile


def index_frames(folder: ImageSeries, scan: Callable[[Storage], VideoIndex]) -> VideoIndex:
    if folder.stream:
        raise VideoError(folder.name, f"there is no video stream {folder.stream}: a folder of images has one.")
    if not folder.sizes.all():
        raise VideoError(folder.name, f"its image {folder.image_name(int(folder.sizes.argmin()))} is empty.")
    name = os.path.join(folder.name, folder.image_name(0))
    first = scan(BytesFile(name, folder.read(0, int(folder.sizes[0]))))
    numbers = np.arange(count := len(folder.sizes), dtype=np.int64)
    missing = folder.missing
    return replace(
        first,
        times=numbers / FRAME_FOLDER_RATE,
        duration=count / FRAME_FOLDER_RATE,
        time_base=1 / Fraction(FRAME_FOLDER_RATE),
        start_tick=0,
        rate=FRAME_FOLDER_RATE,
        keyframes=numbers,
        decoder=replace(first.decoder, stateless=True, needs_first_packet=False),
        packets=PacketTable(folder.offsets, folder.sizes, np.ones(count, bool), numbers[:0], numbers, direct=True),
        frame_packets=numbers,
        key_packets=numbers,
        from_timestamps=True,
        losses=(f"{missing} of its numbered images are missing, and are not counted.",) if missing else (),
    )
