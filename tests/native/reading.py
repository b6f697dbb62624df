import numpy as np

from streamflow.video.decode.output import Output
from streamflow.video.decode.reader import Reader
from streamflow.video.pixels.geometry import Scale
from streamflow.video.pixels.viewport import Viewport

NATIVE = "the native core"


def read(reader, numbers, size=None, **options):
    viewport = Viewport.whole(reader.index.height, reader.index.width)
    viewport = viewport.then(Scale(size, "area")) if size else viewport
    rows = np.zeros((len(numbers), *viewport.result, 3), np.uint8)
    reader.read_into([Output(np.array(numbers, np.int64), viewport, "rgb", rows)], **options)
    return rows


def through_pyav(source, **options):
    reader = Reader(source, **options)
    reader._decoder.native.refusal = "the test says so"
    return reader
