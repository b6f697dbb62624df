"""From the bytes of a manifest, or of a file of classes, to its lines."""

import json
import re

from streamflow.errors import UsageError, redact
from streamflow.sources.dataset.files import read_bytes

_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")  # left by joining files, by web pages and by DOS


def check_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise UsageError(f'encoding= is the name of a text encoding, such as "cp1252", not {encoding!r:.80}') from None
    return encoding


def read_lines(name: str, encoding: str) -> list[str]:
    return lines_of(read_bytes(name), name, encoding)


def lines_of(data: bytes, name: str, encoding: str) -> list[str]:
    marked = json.detect_encoding(data)  # by a byte order mark; it says UTF-8 where there is none
    codec = encoding if marked == "utf-8" else marked
    try:
        text = data.decode(codec)
    except UnicodeDecodeError as error:
        line = len(_split(error.object[: error.start].decode(codec, "replace")))
        cause = f"the byte {error.object[error.start]:#04x} is not {codec.removesuffix('-sig')} text"
        cure = 'Save the file as UTF-8, or name its encoding, as in encoding="cp1252"'
        raise UsageError(redact(f"{name}, line {line}: {cause}. {cure}")) from None
    if "\0" in text:
        line = len(_split(text[: text.index("\0")]))
        raise UsageError(redact(f"{name}, line {line}: this is not text, since it has a zero byte"))
    return _split(visible(text))


def visible(text: str) -> str:
    return text if text.isascii() and "\x1a" not in text else _INVISIBLE.sub("", text)


def _split(text: str) -> list[str]:
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
