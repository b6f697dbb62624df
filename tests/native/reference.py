"""What the kernels compute, in plain NumPy: `ideal` in floating point, and `exact` with their rounding."""

import numpy as np

# The shares of red and blue in luma, by FFmpeg's number for the matrix.
SHARES = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}


def running_shares(before, after, interpolation):
    """Return [after, before]: how much of each result the samples up to each one make, in whole numbers."""
    margin = before // after + 2
    result, sample = np.arange(after)[:, None], np.arange(-margin, before + margin)
    if interpolation == "bilinear" or after > before:
        shares = 2 * max(before, after) - abs((2 * sample + 1) * after - (2 * result + 1) * before)
    else:
        shares = np.minimum((result + 1) * before, (sample + 1) * after) - np.maximum(result * before, sample * after)
    running = np.maximum(shares, 0).cumsum(1)
    return np.concatenate([running[:, margin : margin + before - 1], running[:, -1:]], 1)  # the edges are repeated


def blend(samples, after, interpolation, exact, one=32768):
    """Resize the first axis."""
    running = running_shares(len(samples), after, interpolation)
    total = running[:, -1:]
    if not exact:
        return np.tensordot(np.diff(running / total, prepend=0), samples, 1)
    weights = np.diff((running * one + total // 2) // total, prepend=0) * (32768 // one)
    rows = [
        -((np.multiply.outer(-row[row > 0], np.ones_like(samples[0])) * samples[row > 0] + 16384) >> 15)
        for row in weights
    ]
    return np.minimum([terms.sum(0) for terms in rows], 32767)


def scale(plane, size, interpolation, exact, bits=8):
    """Return the plane at `size`, in 128ths of an 8-bit level."""
    samples = plane.astype(np.int64) << 15 - bits
    if plane.ndim == 2 and bits == 8 and plane.shape[1] <= (2 if interpolation == "bilinear" else 3) * size[1]:
        return blend(blend(samples.T, size[1], interpolation, exact, one=128).T, size[0], interpolation, exact)
    rows = blend(samples, size[0], interpolation, exact)
    return blend(rows.swapaxes(0, 1), size[1], interpolation, exact).swapaxes(0, 1)


def to_bytes(samples, exact, full_range=True):
    black, gain = (0, 1) if full_range else (16 * 128, 255 / 219)
    if exact:
        return ((((samples - black) * int(16384 * gain) >> 16) + 16) >> 5).clip(0, 255)
    return ((samples - black) * gain / 128).clip(0, 255)


def resize(image, size, interpolation, exact):
    return to_bytes(scale(image, size, interpolation, exact), exact)


def convert(planes, region, size, interpolation, color, *, bits, matrix, full_range, exact):
    """Return `region` of 4:2:0 planes at `size`, as [H, W, C]."""
    top, left, height, width = region
    y = scale(planes[0][top : top + height, left : left + width], size, interpolation, exact, bits)
    if color == "gray":
        return to_bytes(y, exact, full_range)[..., None]
    chroma = [plane[top // 2 :, left // 2 :][: (height + 1) // 2, : (width + 1) // 2] for plane in planes[1:]]
    resized = (height, width) != size
    half_chroma = bits == 8 and not (size[0] % 2 or size[1] % 2) and (size[1] >= 128 or not resized)
    if not resized:
        u, v = (plane.astype(np.int64).repeat(2, 0).repeat(2, 1) << 7 for plane in chroma)
    elif half_chroma:
        u, v = (scale(plane, (size[0], size[1] // 2), interpolation, exact).repeat(2, 1) for plane in chroma)
    else:
        u, v = (scale(plane, size, interpolation, exact, bits) for plane in chroma)
    y, u, v = y - (0 if full_range else 16 * 128), u - 128 * 128, v - 128 * 128

    def term(samples, gain):
        if not exact:
            return samples * gain / 128
        return ((samples + 64 >> 7) * 8 if half_chroma else samples) * round(gain * 8192) >> 16

    (red, blue), spread = SHARES[matrix], 2 if full_range else 2 * 255 / 224
    luma, green = term(y, 1 if full_range else 255 / 219), 1 - red - blue
    tints = [
        term(v, spread * (1 - red)),
        term(u, -spread * (1 - blue) * blue / green) + term(v, -spread * (1 - red) * red / green),
        term(u, spread * (1 - blue)),
    ]
    rgb = luma[..., None] + np.stack(tints, -1)
    rgb = (rgb + 9 >> 4 if exact and not half_chroma else rgb).clip(0, 255)
    return rgb[..., ::-1] if color == "bgr" else rgb
