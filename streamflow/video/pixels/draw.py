"""Drawing one decoded picture: with the native kernels where they take it, and else with swscale."""

from streamflow.video.pixels import kernels
from streamflow.video.pixels.chain import draw_filtered
from streamflow.video.pixels.convert import thread_converter
from streamflow.video.pixels.deep import DEEP_COLORS, draw_deep
from streamflow.video.pixels.hdr import ToneCurve
from streamflow.video.pixels.picture import Picture
from streamflow.video.pixels.planes import Pixels, copy_pixels
from streamflow.video.pixels.viewport import Viewport


def draw(
    picture: Picture, viewport: Viewport, color: str, rows: Pixels, row: int, curve: ToneCurve | None = None
) -> None:
    """Write the viewport's window into one of `rows` [T, H, W, C]. Any bars around it are left as they are."""
    out = viewport.inside(rows[row : row + 1])
    if viewport.filters:
        draw_filtered(picture, viewport.filters, color, out[0], curve)
        return
    if not out.size or kernels.convert(picture, viewport, color, out, curve):
        return
    if curve is not None or color in DEEP_COLORS:
        draw_deep(picture, viewport, color, out[0], curve)
        return
    converter, (top, left, height, width) = thread_converter(color), viewport.window
    if viewport.resizes:
        region, size, interpolation = viewport[1:4]
        scaled = converter.convert(picture, region=region, size=size, interpolation=interpolation)
        copy_pixels(scaled[top : top + height, left : left + width], out[0])
    else:
        converter.convert(picture, region=viewport.window, out=out[0])
