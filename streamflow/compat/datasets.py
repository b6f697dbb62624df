"""The hook in Hugging Face's datasets: a `Video` column gives our `VideoDecoder`.

The class itself is changed, since users make its objects, as in `cast_column("video", Video())`.
"""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from datasets import DownloadConfig, Video, config
from datasets.features import features
from datasets.formatting.np_formatter import NumpyFormatter
from datasets.formatting.torch_formatter import TorchFormatter
from datasets.utils.file_utils import is_local_path, xopen
from datasets.utils.py_utils import string_to_dict

from streamflow.compat.torchcodec import VideoDecoder


class CellDecoder(VideoDecoder):
    """Remembers its cell, which is what is stored when a `map` returns it."""

    cell: dict[str, Any]


@functools.cache
def install() -> None:
    Video.decode_example = _decode
    _pass_decoders(Video, "encode_example", lambda decoder: decoder.cell)
    _pass_decoders(features, "_cast_to_python_objects", lambda decoder: (decoder.cell, True))
    for formatter in (NumpyFormatter, TorchFormatter):
        _pass_decoders(formatter, "_tensorize", lambda decoder: decoder)
    # A spawned worker gets the hook with its column. Other pickles, and so the fingerprints of caches, stay the same.
    ForkingPickler.register(Video, lambda feature: (_hooked_feature, (), vars(feature)))


def _hooked_feature() -> Any:
    install()
    return Video()


def _pass_decoders(owner: Any, name: str, result: Callable[[CellDecoder], Any]) -> None:
    """Teach a function that knows TorchCodec's decoder by its class what to give for ours."""
    original, place = getattr(owner, name), isinstance(owner, type)  # a method's first argument is its object

    @functools.wraps(original)
    def taught(*arguments: Any, **options: Any) -> Any:
        value = arguments[place] if len(arguments) > place else None
        return result(value) if isinstance(value, CellDecoder) else original(*arguments, **options)

    setattr(owner, name, taught)


def _decode(feature: Any, value: Any, token_per_repo_id: dict[str, Any] | None = None) -> Any:
    if not feature.decode:
        raise RuntimeError("this column was made with Video(decode=False)")
    if not isinstance(value, dict | str):
        return value
    cell = {"path": value, "bytes": None} if isinstance(value, str) else {key: value[key] for key in ("path", "bytes")}
    if (source := cell["bytes"] or cell["path"]) is None:
        raise ValueError("this cell of a Video column has neither a path nor bytes")
    if isinstance(source, str) and not is_local_path(source):
        source = _open_remote(source, token_per_repo_id or {})
    settings = "stream_index", "dimension_order", "num_ffmpeg_threads", "device", "seek_mode"
    decoder = CellDecoder(source, **{name: getattr(feature, name) for name in settings})
    decoder.cell, vars(decoder.metadata)["path"] = cell, cell["path"]
    return decoder


def _open_remote(path: str, tokens: dict[str, Any]) -> Any:
    """Only datasets knows its own chained URLs, and which token is for which repository."""
    url = path.rpartition("::")[2]
    if path.startswith(("http://", "https://")) and not url.startswith(config.HF_ENDPOINT):
        return path
    pattern = config.HUB_DATASETS_URL if url.startswith(config.HF_ENDPOINT) else config.HUB_DATASETS_HFFS_URL
    repository = (string_to_dict(url, pattern) or {}).get("repo_id", "")
    return xopen(path, "rb", download_config=DownloadConfig(token=tokens.get(repository)))
