"""What becomes of a detector's boxes: things, their identity from frame to frame, and a picture of them."""

import itertools
from dataclasses import dataclass

import cv2
import numpy as np

LEAST_SCORE = 0.8
COLORS = [(255, 196, 0), (0, 214, 170), (255, 120, 200), (110, 190, 255), (190, 240, 80), (255, 150, 90)]


@dataclass
class Thing:
    label: str
    score: float
    box: list[float]  # left, top, right, bottom
    track: int | None = None


def things_in(clip, row, classes):
    """Return what the detector is sure of in one frame, in the pixels of the original."""
    boxes, scores, labels = (clip.extras["result"][key][row].numpy() for key in ("boxes", "scores", "labels"))
    boxes = ((boxes.reshape(-1, 2, 2) - clip.extras["offset"]) / clip.extras["scale"]).reshape(-1, 4)
    sure = np.flatnonzero(scores >= LEAST_SCORE)
    return [Thing(classes[int(labels[n])], float(scores[n]), boxes[n].tolist()) for n in sure]


class Tracker:
    """Gives each thing the number of the nearest one of its class in the last few frames, or else a new number."""

    REACH = 1.5  # in diagonals of a box. A slow model sees few frames, so boxes need not overlap
    MEMORY = 5  # frames

    def __init__(self):
        self.numbers = itertools.count(1)
        self.tracks = {}  # by number: the thing as last seen, and the frames since

    def update(self, things):
        pairs = [
            (distance(thing.box, last.box), at, number)
            for at, thing in enumerate(things)
            for number, (last, _) in self.tracks.items()
            if thing.label == last.label
        ]
        unseen = dict(self.tracks)
        for apart, at, number in sorted(pairs):
            if apart < self.REACH and things[at].track is None and unseen.pop(number, None):
                things[at].track = number
        self.tracks = {number: (last, age + 1) for number, (last, age) in unseen.items() if age < self.MEMORY}
        for thing in things:
            thing.track = thing.track or next(self.numbers)
            self.tracks[thing.track] = thing, 0
        return things


def distance(box, other):
    box, other = np.reshape(box, (2, 2)), np.reshape(other, (2, 2))
    return np.linalg.norm(box.mean(0) - other.mean(0)) / max(1, np.linalg.norm(other[1] - other[0]))


def annotate(frame, things, scale=(1, 1), offset=(0, 0)):
    """Return an RGB frame as a JPEG, with the things drawn on it."""
    picture = cv2.cvtColor(frame, cv2.COLOR_RGB2BGR)
    zoom = max(frame.shape[0] / 360, frame.shape[1] / 640)
    font, size, stroke = cv2.FONT_HERSHEY_SIMPLEX, 0.55 * zoom, max(1, round(zoom))
    for thing in things:
        (left, top), corner = (np.reshape(thing.box, (2, 2)) * scale + offset).round().astype(int).tolist()
        color = COLORS[(thing.track or 0) % len(COLORS)][::-1]
        text = f"{thing.label} #{thing.track}" if thing.track else thing.label
        (width, height), below = cv2.getTextSize(text, font, size, stroke)
        cv2.rectangle(picture, (left, top), corner, color, 2 * stroke)
        left, top = max(0, min(left, frame.shape[1] - width - 8)), max(top, height + below + 4)
        cv2.rectangle(picture, (left, top - height - below - 4), (left + width + 8, top), color, cv2.FILLED)
        cv2.putText(picture, text, (left + 4, top - below - 1), font, size, (20, 20, 20), stroke, cv2.LINE_AA)
    return cv2.imencode(".jpg", picture)[1].tobytes()
