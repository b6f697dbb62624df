"""What a diagnosis can conclude."""

import enum
from typing import NamedTuple


class Cause(enum.Enum):
    """Why the bottleneck is slow: one of a fixed few, so that it can be the label of a metric."""

    CONSUMER = "consumer"
    ARRIVALS = "arrivals"
    CONSUMER_BEHIND = "consumer_behind"
    CAMERA_DOWN = "camera_down"
    BURSTS = "bursts"
    BATCHING = "batching"
    STUCK = "stuck"
    SOURCE = "source"
    STORAGE = "storage"
    DECODING = "decoding"
    MODEL = "model"
    EVENT_LOOP = "event_loop"
    GIL = "gil"
    CORES = "cores"
    WORKERS = "workers"
    SERIAL = "serial"
    OVERHEAD = "overhead"


# For a dashboard, which has one text for each cause. So each must hold for every stage that can have that cause.
NEXT_STEPS = {
    Cause.CONSUMER: "The loader is fast enough.",
    Cause.ARRIVALS: "The stages keep up, so the cameras or callers set the pace.",
    Cause.CONSUMER_BEHIND: "The consumer is too slow for the cameras: move its work into a stage with workers.",
    Cause.CAMERA_DOWN: "The stages keep up, but a camera gives no frames: status() says why.",
    Cause.BURSTS: "The stages have time to spare, but input comes in bursts: give it more room to wait.",
    Cause.BATCHING: "Requests wait for a batch that does not fill: shorten its timeout_s.",
    Cause.STUCK: "A call has not returned, so it is very slow or stuck: look at what it waits for.",
    Cause.SOURCE: "The source is slow to give items. stats() says how to take work off it.",
    Cause.STORAGE: "Storage is slow: bring the files closer.",
    Cause.DECODING: "Decoding is the limit. stats() says whether more workers or cheaper decoding will help.",
    Cause.MODEL: "The model is the ceiling: it needs less to do, or a faster device.",
    Cause.EVENT_LOOP: "It holds up the event loop, one item at a time: move it to workers.",
    Cause.GIL: "It holds the GIL, so more threads will not help: it needs processes.",
    Cause.CORES: "The cores are busy, so more workers will not help: make its work cheaper, or add cores.",
    Cause.WORKERS: "Give it more workers.",
    Cause.SERIAL: "Its items wait for each other, so more workers are not the cure. stats() says why.",
    Cause.OVERHEAD: "Its items are so quick that passing them on costs more than the work.",
}


class Finding(NamedTuple):
    cause: Cause
    reason: str  # the evidence, in whole sentences
    steps: tuple[str, ...] = ()  # sentences, of which each alone should help. There are none if no setting would
