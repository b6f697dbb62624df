"""Small random changes to bytes, numbers and text."""

import copy

EDGE_NUMBERS = (0, 1, 2, 7, 255, 256, 65535, 2**20, 2**24, 10**8, 2**28, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1)
EDGE_VALUES = (*EDGE_NUMBERS, -1, 2**63, 10**400, 0.5, 1e-320, 1e308, float("nan"), float("inf"))
EDGE_VALUES += (None, True, "", "h264", "aac", "yuv444p", "é\0", [], [0], [[1, 2]], {}, {"dtype": 1})
EDGE_TEXTS = (b"", b"\n", b"\r", b"\0", b",", b";", b"\t", b" ", b'"', b"'", b"#", b"-", b".", b":", b"\\", b"\xff")
EDGE_TEXTS += (b"\xef\xbb\xbf", b"\xff\xfe", b"{", b"}", b"[", b"]", b"null", b"true", b"NaN", b"inf", b"1e999", b"-1")
EDGE_TEXTS += (b"\\ud800", "²٣".encode(), b"9" * 30, b"9" * 400, b"9" * 5000, b"[" * 3000, b" " * 3000, b"a" * 200_000)


def mutate_bytes(data, draw, spans):
    """Overwrite a few places within `spans`, which are (start, end). The length stays."""
    data = bytearray(data)
    for _ in range(draw.choice((1, 1, 2, 4))):
        start, end = draw.choice(spans)
        at, how = draw.randrange(start, end), draw.randrange(5)
        if how == 0:
            new = bytes([data[at] ^ 1 << draw.randrange(8)])
        elif how == 1:
            new = draw.randbytes(draw.choice((1, 2, 4, 16)))
        elif how == 2:
            new = bytes(draw.choice((1, 4, 32)))
        else:
            at -= (at - start) % 4  # where the fields of a table lie
            new = draw.choice((*EDGE_NUMBERS, (int.from_bytes(data[at : at + 4]) - 1) % 2**32)).to_bytes(4)
        data[at : at + len(new)] = new[: len(data) - at]
    return bytes(data)


def mutate_json(value, draw):
    """Replace or remove one part of a dict or list, in place."""
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    part = value[key]
    if isinstance(part, dict | list) and part and draw.random() < 0.85:
        mutate_json(part, draw)
    elif draw.random() < 0.1:
        del value[key]
    elif isinstance(part, bool) and draw.random() < 0.7:
        value[key] = not part
    elif isinstance(part, int) and part < 2**63 and draw.random() < 0.5:
        value[key] = part + draw.choice((-8, -1, 1, 8, part))
    else:
        value[key] = copy.deepcopy(draw.choice(EDGE_VALUES))


def mutate_text(text, draw):
    for _ in range(draw.choice((1, 1, 2, 4))):
        at, other = draw.randrange(len(text) + 1), draw.randrange(len(text) + 1)
        new = draw.choice((draw.choice(EDGE_TEXTS), draw.choice(EDGE_TEXTS), text[other : other + 20]))
        text = text[:at] + new + text[at + draw.choice((0, 0, 1, 2, 8)) :]
    return text
