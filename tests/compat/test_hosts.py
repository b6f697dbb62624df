"""transformers, qwen-vl-utils and datasets give with streamflow what they give with TorchCodec."""

import re
from pathlib import Path

import pytest
import torch

from tests.compat.beside import assert_equal
from tests.conftest import need_module
from tests.training.launching import run
from tests.video.http_server import serving

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(600)]


def renamed(value):
    if isinstance(value, dict):
        return {key: "streamflow" if key == "video_backend" else renamed(part) for key, part in value.items()}
    return type(value)(map(renamed, value)) if isinstance(value, list | tuple) else value


def test_each_host_gives_the_same_tensors_and_metadata(files, tmp_path):
    for name in ("torchcodec", "qwen_vl_utils", "datasets"):
        need_module(name)
    with serving(Path(files["ntsc.mp4"]).read_bytes()) as server:
        url = server.url.replace(" ", "_")
        for reader in ("own", "streamflow"):
            server.ranges = reader == "streamflow"  # transformers' own asks for none
            run(
                "tests/compat/hosted.py",
                reader,
                tmp_path / reader,
                files["plain.mp4"],
                files["variable.mp4"],
                url,
            )
    own, ours = (torch.load(tmp_path / reader, weights_only=False) for reader in ("own", "streamflow"))
    assert ours.pop("error").startswith("gone.mp4: ")
    assert_equal(ours, renamed(own), "hosts")


def test_the_video_language_example_learns_on_two_ranks(tmp_path):
    need_module("torchvision")
    output = run("examples/train_video_language.py", "--folder", tmp_path, ranks=2)
    right = dict(re.findall(r"Rows with (\d) videos?: (\d+)% right", output))
    assert right.keys() == {"0", "1", "2"} and min(map(int, right.values())) >= 80


def test_a_video_column_decodes_in_workers_that_never_called_enable(files, tmp_path):
    need_module("datasets")
    output = run("tests/compat/in_workers.py", files["plain.mp4"])
    assert "map: [40, 40]" in output and "spawned: ['CellDecoder', 'CellDecoder']" in output
