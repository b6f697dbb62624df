"""Small videos for the training examples. A random texture pans, so no single frame tells its class."""

import av
import numpy as np

HEIGHT, WIDTH = 48, 64


def write_pan(path, rate, offsets, random):
    """Write a video at `rate` frames a second, whose texture lies `offsets[n]` pixels further down in frame n."""
    rows, columns = np.fft.fftfreq(HEIGHT)[:, None], np.fft.fftfreq(WIDTH)
    spectrum = np.fft.fft2(random.normal(size=(HEIGHT, WIDTH))) * np.exp(-150 * (rows**2 + columns**2))
    texture = np.fft.ifft2(spectrum * np.exp(-2j * np.pi * rows * offsets[:, None, None])).real
    pictures = np.clip(128 + 50 * texture / texture.std(), 0, 255).astype(np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate=rate, options={"preset": "ultrafast", "g": str(rate), "threads": "1"})
        stream.height, stream.width = HEIGHT, WIDTH
        for picture in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="gray")))
        file.mux(stream.encode(None))


def make_once(folder, write_videos):
    """Fill `folder` unless it exists. It appears only when it is whole, so a killed run leaves no half dataset."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        write_videos(partial)
        partial.rename(folder)
