// The kernels in plain C, written so that compilers vectorise them.

#include <math.h>
#include <string.h>

#include "kernels.h"

static inline int16_t add_weighted(int16_t sum, int16_t sample, int16_t weight) {
    int total = sum - ((sample * weight + WEIGHT_ONE / 2) >> 15);
    return (int16_t)(total > INT16_MAX ? INT16_MAX : total);
}

static inline int16_t widen(uint8_t value) { return (int16_t)(value << SAMPLE_SHIFT); }

static inline int16_t times(int16_t sample, int16_t gain) { return (int16_t)((sample * gain) >> 16); }

static inline uint8_t to_byte(int value) { return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value); }

static inline int16_t sample_at(const uint8_t *row, int x, Depth depth) {
    if (depth == EIGHT_BITS)
        return widen(row[x]);
    int16_t value;
    memcpy(&value, row + 2 * x, sizeof value);
    return (int16_t)(depth == SAMPLES ? value : (value & 1023) << (SAMPLE_SHIFT - 2));
}

static void blend_rows(const Rows *rows, const Taps *taps, int top, int count, int16_t *restrict out, int out_stride) {
    const Rows source = *rows;
    for (int y = top; y < top + count; y++, out += out_stride) {
        memset(out, 0, (size_t)source.width * sizeof *out);
        for (int tap = 0; tap < taps->count; tap++) {
            const uint8_t *row = source.data + (taps->first[y] + tap - source.top) * source.stride;
            int16_t weight = taps->weights[y * taps->count + tap].value;
            for (int x = 0; weight && x < source.width; x++)
                out[x] = add_weighted(out[x], sample_at(row, x, source.depth), weight);
        }
    }
}

static void blend_bytes(const Rows *source, int count, const ByteTaps *taps, int size, int16_t *restrict out,
                        int out_stride) {
    const uint8_t *data = source->data;
    ptrdiff_t stride = source->stride;
    for (int x = 0; x < size; x++) {
        const ByteTaps *four = taps + x / 16 * 2 + x / 4 % 2;
        int half = x / 8 % 2, at[4], weights[4];
        for (int tap = 0; tap < 4; tap++) {
            at[tap] = four->offsets[half] + four->picks[half][x % 4 * 4 + tap];
            weights[tap] = -four->weights[half][x % 4 * 4 + tap];
        }
        for (int y = 0; y < count; y++) {
            int sum = 0;
            for (int tap = 0; tap < 4; tap++)
                sum += data[y * stride + at[tap]] * weights[tap];
            out[y * out_stride + x] = (int16_t)sum;
        }
    }
}

static void blend_columns(const int16_t *restrict strip, int stride, int width, const Taps *taps, int step,
                          int16_t *restrict scratch, int16_t *restrict out, int out_stride) {
    for (int x = 0; x < width; x++)
        for (int row = 0; row < STRIP_ROWS; row++)
            scratch[x * STRIP_ROWS + row] = strip[row * stride + x];
    for (int x = 0; x < taps->size; x++) {
        int16_t sums[STRIP_ROWS] = {0};
        for (int tap = 0; tap < taps->count; tap++) {
            const int16_t *column = scratch + (taps->first[x] + tap * step) * STRIP_ROWS;
            int16_t weight = taps->weights[x * taps->count + tap].value;
            for (int row = 0; row < STRIP_ROWS; row++)
                sums[row] = add_weighted(sums[row], column[row], weight);
        }
        for (int row = 0; row < STRIP_ROWS; row++)
            out[row * out_stride + x] = sums[row];
    }
}

static inline int16_t enter(int16_t sample, int16_t add, const Matrix *m) {
    return (int16_t)(((sample + add) & m->mask) >> m->shift_in);
}

static inline void color_pixel(int16_t y, int16_t u, int16_t v, const Matrix *m, uint8_t *red, uint8_t *green,
                               uint8_t *blue) {
    int luma = times(enter(y, m->luma_add, m), m->luma) + m->rounding;
    u = enter(u, m->chroma_add, m);
    v = enter(v, m->chroma_add, m);
    *red = to_byte((luma + times(v, m->red_v)) >> m->shift_out);
    *green = to_byte((luma + times(u, m->green_u) + times(v, m->green_v)) >> m->shift_out);
    *blue = to_byte((luma + times(u, m->blue_u)) >> m->shift_out);
}

static void interleave(const uint8_t *const rgb[3], uint8_t *restrict out, int width) {
    const uint8_t *restrict red = rgb[0], *restrict green = rgb[1], *restrict blue = rgb[2];
    for (int x = 0; x < width; x++) {
        out[3 * x] = red[x];
        out[3 * x + 1] = green[x];
        out[3 * x + 2] = blue[x];
    }
}

static void to_rgb(const int16_t *const yuv[3], int half_chroma, const Matrix *matrix, uint8_t *const rgb[3],
                   uint8_t *packed, int width) {
    const int16_t *restrict y = yuv[0], *restrict u = yuv[1], *restrict v = yuv[2];
    const Matrix m = *matrix;
    uint8_t *restrict red = rgb[0], *restrict green = rgb[1], *restrict blue = rgb[2];
    if (half_chroma) {
        for (int pair = 0; pair < (width + 1) / 2; pair++) {
            int x = 2 * pair;
            color_pixel(y[x], u[pair], v[pair], &m, red + x, green + x, blue + x);
            color_pixel(y[x + 1], u[pair], v[pair], &m, red + x + 1, green + x + 1, blue + x + 1);
        }
    } else {
        for (int x = 0; x < width; x++)
            color_pixel(y[x], u[x], v[x], &m, red + x, green + x, blue + x);
    }
    if (packed)
        interleave((const uint8_t *const *)rgb, packed, width);
}

static void to_bytes(const int16_t *restrict samples, int16_t offset, int16_t gain, uint8_t *restrict out, int width) {
    for (int x = 0; x < width; x++)
        out[x] = to_byte((times((int16_t)(samples[x] - offset), gain) + 16) >> 5);
}

static void reverse(const uint8_t *restrict row, uint8_t *restrict out, int width) {
    for (int x = 0; x < width; x++)
        out[x] = row[width - 1 - x];
}

static void bytes_to_rgb(const uint8_t *const yuv[3], const Matrix *matrix, uint8_t *const rgb[3], uint8_t *packed,
                         int width) {
    const Matrix m = *matrix;
    const uint8_t *restrict y = yuv[0], *restrict u = yuv[1], *restrict v = yuv[2];
    uint8_t *restrict red = rgb[0], *restrict green = rgb[1], *restrict blue = rgb[2];
    for (int pair = 0; pair < width / 2; pair++)
        for (int x = 2 * pair; x < 2 * pair + 2; x++)
            color_pixel(widen(y[x]), widen(u[pair]), widen(v[pair]), &m, red + x, green + x, blue + x);
    if (packed)
        interleave((const uint8_t *const *)rgb, packed, width);
}

static inline float larger(float a, float b) { return a > b ? a : b; }

static inline float within(float value, float most) { return larger(value, 0) < most ? larger(value, 0) : most; }

static void tone_map(const int16_t *const yuv[3], const Signal *signal, const ToneCurve *curve, uint8_t *const rgb[3],
                     int width) {
    const Signal s = *signal;
    for (int x = 0; x < width; x++) {
        float luma = yuv[0][x] * s.luma + s.offset, light[3];
        float u = (float)(yuv[1][x] - (128 << SAMPLE_SHIFT)), v = (float)(yuv[2][x] - (128 << SAMPLE_SHIFT));
        float wide[3] = {luma + v * s.red_v, luma + (u * s.green_u + v * s.green_v), luma + u * s.blue_u};
        for (int i = 0; i < 3; i++)
            wide[i] = curve->light[(int)within(wide[i], SIGNAL_LEVELS - 1)];
        for (int i = 0; i < 3; i++) {
            const float *mix = curve->primaries[i];
            light[i] = wide[0] * mix[0] + wide[1] * mix[1] + wide[2] * mix[2];
        }
        float top = larger(larger(light[0], light[1]), larger(light[2], 0));
        float gain = (top * HABLE_ABOVE[0] + HABLE_ABOVE[1]) * curve->gain /
                     ((top * HABLE_BELOW[0] + HABLE_BELOW[1]) * top + HABLE_BELOW[2]);
        for (int i = 0; i < 3; i++) {
            float root = sqrtf(sqrtf(within(light[i] * gain, 1))), level = GAMMA[0];
            for (int term = 1; term < 5; term++)
                level = level * root + GAMMA[term];
            rgb[i][x] = to_byte((int)level);
        }
    }
}

const Kernels portable_kernels = {
    "portable C", blend_rows, blend_bytes, blend_columns, to_rgb, bytes_to_rgb, to_bytes, reverse, interleave, tone_map,
};
