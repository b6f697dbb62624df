"""Drawn street scenes that stand in for cameras. They hold things that a detector trained on photographs knows."""

from pathlib import Path

import av
import cv2
import numpy as np

RATE, SECONDS = 15, 20
WHITE, BLACK, STEEL = (245, 245, 245), (25, 25, 25), (120, 122, 128)
FONT, SMOOTH = cv2.FONT_HERSHEY_DUPLEX, cv2.LINE_AA


def around(centre, radius, turns):
    angles = 2 * np.pi * np.asarray(turns)
    return (centre + radius * np.stack([np.sin(angles), -np.cos(angles)], -1)).round().astype(np.int32)


def write_centred(picture, text, centre, size, color, stroke):
    (width, height), _ = cv2.getTextSize(text, FONT, size, stroke)
    cv2.putText(picture, text, (centre[0] - width // 2, centre[1] + height // 2), FONT, size, color, stroke, SMOOTH)


def stop_sign(picture, centre):
    for radius, color in ((62, WHITE), (57, (200, 25, 35))):
        cv2.fillPoly(picture, [around(centre, radius, (np.arange(8) + 0.5) / 8)], color, SMOOTH)
    write_centred(picture, "STOP", centre, 1.2, WHITE, 3)


def clock(picture, centre):
    for radius, color in ((60, BLACK), (53, WHITE)):
        cv2.circle(picture, centre, radius, color, cv2.FILLED, SMOOTH)
    for hour in range(1, 13):
        write_centred(picture, str(hour), around(centre, 42, hour / 12).tolist(), 0.42, BLACK, 1)
    for length, turn in ((24, 0.85), (36, 0.17)):
        cv2.line(picture, centre, around(centre, length, turn).tolist(), BLACK, 3, SMOOTH)


def traffic_light(picture, centre):
    x, y = centre
    cv2.rectangle(picture, (x - 24, y - 66), (x + 24, y + 66), BLACK, cv2.FILLED)
    for down, color in ((-42, (255, 50, 40)), (0, (230, 170, 20)), (42, (30, 190, 100))):
        cv2.circle(picture, (x, y + down), 16, color, cv2.FILLED, SMOOTH)


def draw_street(height, width, things, seed):
    chance, ground = np.random.default_rng(seed), height * 4 // 5
    picture = np.linspace((95, 150, 220), (225, 230, 235), height).astype(np.uint8)[:, None].repeat(width, 1)
    for left in range(0, width, 90):
        top, shade = int(chance.uniform(0.4, 0.65) * height), int(chance.uniform(140, 185))
        cv2.rectangle(picture, (left, top), (left + 84, ground), (shade, shade - 6, shade - 10), cv2.FILLED)
    picture[ground:] = 75
    for thing, x in zip(things, np.linspace(0, width, len(things) + 2)[1:-1].astype(int).tolist(), strict=True):
        cv2.rectangle(picture, (x - 4, height // 3), (x + 4, ground + 15), STEEL, cv2.FILLED)
        thing(picture, (x, height // 3))
    return picture


def write_pan(path, scene, width):
    with av.open(f"file:{path}", "w") as file:
        stream = file.add_stream("libx264", RATE, {"preset": "ultrafast", "g": str(RATE)})
        stream.height, stream.width = len(scene), width
        for turn in np.arange(RATE * SECONDS) / (RATE * SECONDS):
            left = round((scene.shape[1] - width) * (1 - np.cos(2 * np.pi * turn)) / 2)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + width].copy(), "rgb24")))
        file.mux(stream.encode(None))


def sample_cameras(folder):
    """Write the scenes into `folder`, and return `{name: file}`."""
    scenes = {
        "crossing": (360, 640, [stop_sign, traffic_light]),
        "station": (360, 480, [clock, stop_sign]),
        "square": (360, 640, [traffic_light, clock, stop_sign]),
    }
    files = {name: Path(folder) / f"{name}.mp4" for name in scenes}
    for seed, (name, (height, width, things)) in enumerate(scenes.items()):
        write_pan(files[name], draw_street(height, width * 3 // 2, things, seed), width)
    return files
