// The loops over pixels. Each exists as portable C and for AVX2, and both give the same bytes.
//
// Between the steps a sample is 16 bits wide: its 8-bit value times 128. A weight is its share of 32768, negated,
// because a share of 1 fits 16 bits only then.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    SAMPLE_SHIFT = 7,
    WEIGHT_ONE = 32768,
    STRIP_ROWS = 16,      // a frame is resized this many rows at a time, which stay in the CPU's cache
    SIGNAL_LEVELS = 4096, // of HDR's red, green and blue
    ROW_SLACK = 64,       // samples past the end of each scratch row that a kernel may read and write
};

// Held twice, since a CPU spreads 32 bits over a vector at less cost than 16.
typedef union {
    int16_t value, both[2];
    int32_t pair;
} Weight;

// For each of `size` results, the `count` neighbouring samples that make it.
typedef struct {
    int size, count;
    int32_t *first;
    Weight *weights; // [size][count]
} Taps;

// Four results in a row, each from at most four of the 16 bytes at `offset`. A weight is its share of 128, negated.
typedef struct {
    uint8_t picks[2][16]; // the second half is for the four results that come eight later
    int8_t weights[2][16];
    int32_t offsets[2];
} ByteTaps;

typedef enum { EIGHT_BITS, TEN_BITS, SAMPLES } Depth;

// Rows of bytes, or of 16-bit values, from row `top` of their plane on.
typedef struct {
    const uint8_t *data;
    ptrdiff_t stride;
    int top, width;
    Depth depth;
} Rows;

// YUV to RGB. A sample enters as ((sample + add) & mask) >> shift_in, and a gain is a multiple of 1/8192.
typedef struct {
    int16_t luma_add, chroma_add, mask, shift_in;
    int16_t luma, red_v, green_u, green_v, blue_u;
    int16_t rounding, shift_out;
} Matrix;

// YUV samples to HDR's red, green and blue, in levels. `offset` includes the half that rounds them.
typedef struct {
    float luma, offset, red_v, green_u, green_v, blue_u;
} Signal;

// From those to SDR. `ToneCurve.table` in pixels/hdr.py makes it, and says what it means.
typedef struct {
    float primaries[3][3], gain, light[SIGNAL_LEVELS];
} ToneCurve;

// Hable's curve, divided by its argument, is the first of these polynomials over the second.
static const float HABLE_ABOVE[2] = {0.14f, 1 / 60.0f}, HABLE_BELOW[3] = {0.15f, 0.5f, 0.06f};

// 255 x^(1/2.4) + 1/2, to within a fifth, as a polynomial in the fourth root of x.
static const float GAMMA[5] = {61.3726f, -176.7413f, 345.9158f, 24.8071f, 0.3234f};

typedef struct {
    const char *name;
    // Makes `count` rows, from `top` on, of the plane that is resized in height.
    void (*blend_rows)(const Rows *source, const Taps *taps, int top, int count, int16_t *out, int out_stride);
    // Resizes `count` rows of bytes to `size` samples. `taps` has two entries for each 16 of them.
    void (*blend_bytes)(const Rows *source, int count, const ByteTaps *taps, int size, int16_t *out, int out_stride);
    // Resizes the rows of a strip. The taps of one result lie `step` apart. `scratch` has room for a whole strip.
    void (*blend_columns)(const int16_t *strip, int stride, int width, const Taps *taps, int step, int16_t *scratch,
                          int16_t *out, int out_stride);
    // With `half_chroma`, two pixels share a sample of `u` and `v`. If `packed` is not NULL, exactly `width` pixels go
    // there, interleaved, and `rgb` is only scratch.
    void (*to_rgb)(const int16_t *const yuv[3], int half_chroma, const Matrix *matrix, uint8_t *const rgb[3],
                   uint8_t *packed, int width);
    // The same straight from 8-bit planes with half chroma, to whole levels. `width` is even.
    void (*bytes_to_rgb)(const uint8_t *const yuv[3], const Matrix *matrix, uint8_t *const rgb[3], uint8_t *packed,
                         int width);
    // (sample - offset) * gain / 16384, as a byte.
    void (*to_bytes)(const int16_t *samples, int16_t offset, int16_t gain, uint8_t *out, int width);
    void (*reverse)(const uint8_t *row, uint8_t *out, int width);
    // Writes exactly 3 * `width` bytes.
    void (*interleave)(const uint8_t *const rgb[3], uint8_t *out, int width);
    // Each pixel has chroma of its own.
    void (*tone_map)(const int16_t *const yuv[3], const Signal *signal, const ToneCurve *curve, uint8_t *const rgb[3],
                     int width);
} Kernels;

extern const Kernels portable_kernels;

// Returns NULL on a CPU that lacks AVX2.
const Kernels *avx2_kernels(void);
