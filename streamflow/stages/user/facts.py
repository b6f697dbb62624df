"""Until the decode and pixel stages use `attach`."""

from typing import Any

SAMPLE = "sample fields"


def extras_among(facts: Any) -> dict[str, Any]:
    return {}
