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
    STRIP_ROWS = 16, // a frame is resized this many rows at a time, which stay in the CPU's cache
    ROW_SLACK = 64,  // samples past the end of each scratch row that a kernel may read and write
};

// For each of `size` results, the `count` neighbouring samples that make it.
typedef struct {
    int size, count;
    int32_t *first;
    int16_t *weights; // [size][count]
} Taps;

// YUV to RGB. A sample enters as ((sample + add) & mask) >> shift_in, and a gain is a multiple of 1/8192.
typedef struct {
    int16_t luma_add, chroma_add, mask, shift_in;
    int16_t luma, red_v, green_u, green_v, blue_u;
    int16_t rounding, shift_out;
} Matrix;

typedef struct {
    const char *name;
    // One row of `width` samples from `count` rows of a plane, which has 8 bits or else 10.
    void (*blend_rows)(const uint8_t *source, ptrdiff_t stride, int ten_bits, const int16_t *weights, int count,
                       int16_t *out, int width);
    // Resizes the rows of a strip. The taps of one result lie `step` apart. `scratch` has room for a whole strip.
    void (*blend_columns)(const int16_t *strip, int stride, int width, const Taps *taps, int step, int16_t *scratch,
                          int16_t *out, int out_stride);
    // With `half_chroma`, two pixels share a sample of `u` and `v`.
    void (*to_rgb)(const int16_t *y, const int16_t *u, const int16_t *v, int half_chroma, const Matrix *matrix,
                   uint8_t *const rgb[3], int width);
    // The same straight from 8-bit planes with half chroma, to whole levels. `width` is even. If `packed` is not NULL
    // the pixels go there, interleaved.
    void (*bytes_to_rgb)(const uint8_t *const yuv[3], const Matrix *matrix, uint8_t *const rgb[3], uint8_t *packed,
                         int width);
    // (sample - offset) * gain / 16384, as a byte.
    void (*to_bytes)(const int16_t *samples, int16_t offset, int16_t gain, uint8_t *out, int width);
    void (*reverse)(const uint8_t *row, uint8_t *out, int width);
    // Writes exactly 3 * `width` bytes.
    void (*interleave)(const uint8_t *const rgb[3], uint8_t *out, int width);
} Kernels;

extern const Kernels portable_kernels;

// Returns NULL on a CPU that lacks AVX2.
const Kernels *avx2_kernels(void);
