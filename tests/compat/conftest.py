from fractions import Fraction

import numpy as np
import pytest

from tests.footage import make_video
from tests.samples.media import make_talkie


def _tagged_709(stream):
    tags = stream.codec_context
    tags.colorspace = tags.color_primaries = tags.color_trc = 1


KINDS = {
    "plain.mp4": {},
    "ntsc.mp4": {"rate": Fraction(30000, 1001), "configure": _tagged_709},
    "variable.mp4": {"rate": 100, "ticks": np.cumsum([0, *[3, 2, 30, 1, 4] * 8])[:40], "options": {"bf": "0"}},
    "rotated.mp4": {"configure": lambda stream: stream.set_display_rotation(90)},
    "upside_down.mp4": {"configure": lambda stream: stream.set_display_rotation(180)},
    "ten_bit.mp4": {"pix_fmt": "yuv420p10le"},
    "late.mkv": {"ticks": np.arange(40) + 250},
    "odd.mp4": {"codec": "libvpx-vp9", "size": (65, 97)},
}


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    made = {name: str(make_video(folder / name, 40, **options)) for name, options in KINDS.items()}
    made["talkie.mp4"] = str(make_talkie(folder / "talkie.mp4"))
    made["talkie.mkv"] = str(make_talkie(folder / "talkie.mkv", codec="flac", sound_from_s=0.5))
    (folder / "page.mp4").write_text("<html>")
    return made | {"page": str(folder / "page.mp4"), "gone": str(folder / "gone.mp4")}
