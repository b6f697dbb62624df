// The kernels for AVX2. Only these functions are compiled for it, so the module loads on any x86 CPU.

#include "kernels.h"

#if defined(__x86_64__) && defined(__GNUC__)

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE static inline __attribute__((always_inline)) AVX2

typedef __m256i Vector;

INLINE Vector load(const void *from) { return _mm256_loadu_si256(from); }

INLINE void store(void *to, Vector vector) { _mm256_storeu_si256(to, vector); }

INLINE Vector load_halves(const void *low, const void *high) { return _mm256_loadu2_m128i(high, low); }

INLINE Vector all(int16_t value) { return _mm256_set1_epi16(value); }

INLINE Vector add_weighted(Vector sum, Vector samples, Vector weight) {
    return _mm256_subs_epi16(sum, _mm256_mulhrs_epi16(samples, weight));
}

INLINE Vector widen(const uint8_t *row, ptrdiff_t x, Depth depth) {
    if (depth == SAMPLES)
        return load(row + 2 * x);
    if (depth == TEN_BITS)
        return _mm256_slli_epi16(_mm256_and_si256(load(row + 2 * x), all(1023)), SAMPLE_SHIFT - 2);
    return _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)(row + x))), SAMPLE_SHIFT);
}

INLINE Vector spread(Weight weight) { return _mm256_set1_epi32(weight.pair); }

INLINE Vector blend_16(const uint8_t *source, ptrdiff_t stride, Depth depth, const Weight *weights, int count,
                       ptrdiff_t x) {
    if (count == 1) // its weight is the whole
        return widen(source, x, depth);
    Vector sum = _mm256_setzero_si256();
    for (int tap = 0; tap < count; tap++)
        sum = add_weighted(sum, widen(source + tap * stride, x, depth), spread(weights[tap]));
    return sum;
}

INLINE void blend_counted_rows(const uint8_t *restrict source, ptrdiff_t stride, Depth depth,
                               const Weight *restrict weights, int count, int16_t *restrict out, ptrdiff_t width) {
#pragma GCC unroll 2
    for (ptrdiff_t x = 0; x < width - 16; x += 16)
        store(out + x, blend_16(source, stride, depth, weights, count, x));
    // The last vector overlaps the one before it, so that nothing past the row is read.
    store(out + width - 16, blend_16(source, stride, depth, weights, count, width - 16));
}

// With a constant count, the compiler unrolls the taps and keeps their weights in registers.
#define WITH_CONSTANT(count, CALL)                                                                                     \
    switch (count) {                                                                                                   \
    case 1: CALL(1); break;                                                                                            \
    case 2: CALL(2); break;                                                                                            \
    case 3: CALL(3); break;                                                                                            \
    case 4: CALL(4); break;                                                                                            \
    case 5: CALL(5); break;                                                                                            \
    case 6: CALL(6); break;                                                                                            \
    default: CALL(count);                                                                                              \
    }

AVX2 static void blend_rows(const Rows *rows, const Taps *taps, int top, int count, int16_t *restrict out,
                            int out_stride) {
    const Rows plane = *rows;
    if (plane.width < 16) {
        portable_kernels.blend_rows(rows, taps, top, count, out, out_stride);
        return;
    }
    for (ptrdiff_t y = top; y < top + count; y++, out += out_stride) {
        int used = taps->count;
        const uint8_t *source = plane.data + (taps->first[y] - plane.top) * plane.stride;
        const Weight *weights = taps->weights + y * used;
        for (; !weights[0].value; used--)
            weights++, source += plane.stride;
        while (!weights[used - 1].value)
            used--;
#define BLEND(depth, constant) blend_counted_rows(source, plane.stride, depth, weights, constant, out, plane.width)
#define BLEND_BYTES(constant) BLEND(EIGHT_BITS, constant)
#define BLEND_SAMPLES(constant) BLEND(SAMPLES, constant)
        if (plane.depth == EIGHT_BITS) {
            WITH_CONSTANT(used, BLEND_BYTES)
        } else if (plane.depth == SAMPLES) {
            WITH_CONSTANT(used, BLEND_SAMPLES)
        } else {
            BLEND(TEN_BITS, used);
        }
#undef BLEND
    }
}

AVX2 static void blend_bytes(const Rows *source, int count, const ByteTaps *taps, int size, int16_t *restrict out,
                             int out_stride) {
    if (source->width < 16) {
        portable_kernels.blend_bytes(source, count, taps, size, out, out_stride);
        return;
    }
    ptrdiff_t stride = source->stride;
    for (int x = 0; x < size; x += 16, taps += 2) {
        const ByteTaps part[2] = {taps[0], taps[1]};
        const Vector picks[2] = {load(taps[0].picks), load(taps[1].picks)};
        const Vector weights[2] = {load(taps[0].weights), load(taps[1].weights)};
        const uint8_t *row = source->data;
        int16_t *to = out + x;
        for (int y = 0; y < count; y++, row += stride, to += out_stride) {
            Vector pairs[2];
            for (int i = 0; i < 2; i++) {
                Vector bytes = load_halves(row + part[i].offsets[0], row + part[i].offsets[1]);
                pairs[i] = _mm256_maddubs_epi16(_mm256_shuffle_epi8(bytes, picks[i]), weights[i]);
            }
            store(to, _mm256_abs_epi16(_mm256_hadd_epi16(pairs[0], pairs[1])));
        }
    }
}

// Transposes the 8×8 samples in the low halves of the vectors, and those in the high halves.
INLINE void transpose(Vector v[8]) {
    Vector pairs[8], fours[8];
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_epi16(v[i], v[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi16(v[i], v[i + 1]);
    }
    for (int i = 0; i < 8; i += 4) {
        for (int half = 0; half < 2; half++) {
            fours[i + 2 * half] = _mm256_unpacklo_epi32(pairs[i + half], pairs[i + half + 2]);
            fours[i + 2 * half + 1] = _mm256_unpackhi_epi32(pairs[i + half], pairs[i + half + 2]);
        }
    }
    for (int i = 0; i < 4; i++) {
        v[2 * i] = _mm256_unpacklo_epi64(fours[i], fours[i + 4]);
        v[2 * i + 1] = _mm256_unpackhi_epi64(fours[i], fours[i + 4]);
    }
}

INLINE void blend_counted_columns(const int16_t *restrict columns, const Taps *taps, int count, int step,
                                  int16_t *restrict out, ptrdiff_t stride) {
    const int32_t *first = taps->first;
    const Weight *weights = taps->weights;
    for (int x = 0, size = taps->size; x < size; x += 8) { // the tables are padded with taps of no weight
        Vector v[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++, weights += count) {
            const int16_t *column = columns + (ptrdiff_t)first[x + i] * STRIP_ROWS;
            v[i] = _mm256_setzero_si256();
            for (int tap = 0; tap < count; tap++)
                if (tap < count - 1 || weights[tap].pair) // at most ratios, few results need the last tap
                    v[i] = add_weighted(v[i], load(column + (ptrdiff_t)tap * step * STRIP_ROWS), spread(weights[tap]));
        }
        transpose(v);
        for (int i = 0; i < 8; i++)
            _mm256_storeu2_m128i((void *)(out + (i + 8) * stride + x), (void *)(out + i * stride + x), v[i]);
    }
}

// Turned on its side, a column of the strip is one vector, and each tap one multiplication for all 16 rows.
AVX2 static void blend_columns(const int16_t *restrict strip, int stride, int width, const Taps *taps, int step,
                               int16_t *restrict scratch, int16_t *restrict out, int out_stride) {
    for (ptrdiff_t x = 0; x < width; x += 8) {
        Vector v[8];
        for (ptrdiff_t i = 0; i < 8; i++)
            v[i] = load_halves(strip + i * stride + x, strip + (i + 8) * stride + x);
        transpose(v);
        for (int i = 0; i < 8; i++)
            store(scratch + (x + i) * STRIP_ROWS, v[i]);
    }
#define BLEND(count) blend_counted_columns(scratch, taps, count, step, out, out_stride)
    if (step == 1) {
        WITH_CONSTANT(taps->count, BLEND)
    } else {
        BLEND(taps->count);
    }
#undef BLEND
}

INLINE Vector enter(Vector samples, int16_t add, const Matrix *m) {
    samples = _mm256_and_si256(_mm256_add_epi16(samples, all(add)), all(m->mask));
    return _mm256_srai_epi16(samples, m->shift_in);
}

// What chroma adds to each of red, green and blue.
INLINE void tints(Vector u, Vector v, const Matrix *m, Vector out[3]) {
    out[0] = _mm256_mulhi_epi16(v, all(m->red_v));
    out[1] = _mm256_add_epi16(_mm256_mulhi_epi16(u, all(m->green_u)), _mm256_mulhi_epi16(v, all(m->green_v)));
    out[2] = _mm256_mulhi_epi16(u, all(m->blue_u));
}

// Of 32 pixels, part 0 is 0-7 and 16-23, and part 1 the others: packing the two puts them in order.
INLINE Vector load_part(const int16_t *samples, int part) {
    return load_halves(samples + 8 * part, samples + 16 + 8 * part);
}

// Each channel is shuffled once, so that every byte stands where it will in one of three blocks of 16. Two blends
// then make each block.
INLINE void store_interleaved(const Vector rgb[3], uint8_t *out) {
    const __m128i places[3] = {
        _mm_setr_epi8(0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10, 5),
        _mm_setr_epi8(5, 0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10),
        _mm_setr_epi8(10, 5, 0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15),
    };
    Vector second = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0));
    Vector third = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0));
    Vector placed[3], blocks[3];
    for (int i = 0; i < 3; i++)
        placed[i] = _mm256_shuffle_epi8(rgb[i], _mm256_broadcastsi128_si256(places[i]));
    for (int i = 0; i < 3; i++)
        blocks[i] =
            _mm256_blendv_epi8(_mm256_blendv_epi8(placed[i], placed[(i + 1) % 3], second), placed[(i + 2) % 3], third);
    // A batch is far larger than the CPU's caches. A prefetch past its end is harmless.
    __builtin_prefetch((const void *)((uintptr_t)out + 2048), 1);
    __builtin_prefetch((const void *)((uintptr_t)out + 2048 + 64), 1);
    store(out, _mm256_permute2x128_si256(blocks[0], blocks[1], 0x20));
    store(out + 32, _mm256_blend_epi32(blocks[2], blocks[0], 0xf0));
    store(out + 64, _mm256_permute2x128_si256(blocks[1], blocks[2], 0x31));
}

INLINE void store_colors(const Vector colors[3], uint8_t *const rgb[3], uint8_t *packed, ptrdiff_t x) {
    if (packed)
        store_interleaved(colors, packed + 3 * x);
    else
        for (int i = 0; i < 3; i++)
            store(rgb[i] + x, colors[i]);
}

// Half chroma goes with whole levels. Saying so lets the compiler drop the steps that do nothing.
INLINE void color_row(const int16_t *const yuv[3], int half_chroma, Matrix m, uint8_t *const rgb[3], uint8_t *packed,
                      ptrdiff_t width) {
    const int16_t *y = yuv[0], *u = yuv[1], *v = yuv[2];
    if (half_chroma)
        m.shift_in = 4, m.shift_out = m.rounding = 0;
    else
        m.shift_in = 0, m.shift_out = 4, m.mask = -1;
    for (ptrdiff_t next = 0; next < width; next += 32) {
        ptrdiff_t x = packed && next + 32 > width ? width - 32 : next;
        Vector tint[2][3], luma[2], colors[3];
        if (half_chroma) {
            Vector shared[3];
            tints(enter(load(u + x / 2), m.chroma_add, &m), enter(load(v + x / 2), m.chroma_add, &m), &m, shared);
            for (int channel = 0; channel < 3; channel++) {
                tint[0][channel] = _mm256_unpacklo_epi16(shared[channel], shared[channel]);
                tint[1][channel] = _mm256_unpackhi_epi16(shared[channel], shared[channel]);
            }
        }
        for (int part = 0; part < 2; part++) {
            if (!half_chroma)
                tints(enter(load_part(u + x, part), m.chroma_add, &m), enter(load_part(v + x, part), m.chroma_add, &m),
                      &m, tint[part]);
            luma[part] = _mm256_mulhi_epi16(enter(load_part(y + x, part), m.luma_add, &m), all(m.luma));
            luma[part] = _mm256_add_epi16(luma[part], all(m.rounding));
        }
        for (int channel = 0; channel < 3; channel++) {
            Vector low = _mm256_srai_epi16(_mm256_add_epi16(luma[0], tint[0][channel]), m.shift_out);
            Vector high = _mm256_srai_epi16(_mm256_add_epi16(luma[1], tint[1][channel]), m.shift_out);
            colors[channel] = _mm256_packus_epi16(low, high);
        }
        store_colors(colors, rgb, packed, x);
    }
}

AVX2 static void to_rgb(const int16_t *const yuv[3], int half_chroma, const Matrix *matrix, uint8_t *const rgb[3],
                        uint8_t *packed, int width) {
    if (packed && width < 32)
        portable_kernels.to_rgb(yuv, half_chroma, matrix, rgb, packed, width);
    else if (half_chroma)
        color_row(yuv, 1, *matrix, rgb, packed, width);
    else
        color_row(yuv, 0, *matrix, rgb, packed, width);
}

AVX2 static void to_bytes(const int16_t *samples, int16_t offset, int16_t gain, uint8_t *out, int width) {
    for (int x = 0; x < width; x += 32) {
        Vector parts[2];
        for (int part = 0; part < 2; part++) {
            Vector scaled = _mm256_mulhi_epi16(_mm256_sub_epi16(load_part(samples + x, part), all(offset)), all(gain));
            parts[part] = _mm256_srai_epi16(_mm256_add_epi16(scaled, all(16)), 5);
        }
        store(out + x, _mm256_packus_epi16(parts[0], parts[1]));
    }
}

AVX2 static void reverse(const uint8_t *row, uint8_t *out, int width) {
    Vector backwards = _mm256_broadcastsi128_si256(_mm_setr_epi8(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0));
    int x = 0;
    for (; x + 32 <= width; x += 32)
        store(out + x, _mm256_shuffle_epi8(load_halves(row + width - x - 16, row + width - x - 32), backwards));
    portable_kernels.reverse(row, out + x, width - x);
}

AVX2 static void interleave(const uint8_t *const rgb[3], uint8_t *out, int width) {
    const uint8_t *red = rgb[0], *green = rgb[1], *blue = rgb[2];
    if (width < 32) {
        portable_kernels.interleave(rgb, out, width);
        return;
    }
    for (ptrdiff_t next = 0; next < width; next += 32) {
        ptrdiff_t x = next + 32 > width ? width - 32 : next;
        store_interleaved((Vector[]){load(red + x), load(green + x), load(blue + x)}, out + 3 * x);
    }
}

INLINE Vector centred_chroma(const uint8_t *from) {
    Vector samples = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from));
    return _mm256_sub_epi16(_mm256_slli_epi16(samples, 3), all(128 << 3));
}

// Even and odd pixels are worked on apart, so that each lies beside its chroma without a shuffle.
AVX2 static void bytes_to_rgb(const uint8_t *const yuv[3], const Matrix *matrix, uint8_t *const rgb[3], uint8_t *packed,
                              int width) {
    if (width < 32) {
        portable_kernels.bytes_to_rgb(yuv, matrix, rgb, packed, width);
        return;
    }
    const Matrix m = *matrix;
    const uint8_t *y = yuv[0], *u = yuv[1], *v = yuv[2];
    Vector black = all((int16_t)((m.luma_add & m.mask) >> m.shift_in));
    Vector in_turn = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
    for (ptrdiff_t next = 0; next < width; next += 32) {
        ptrdiff_t x = next + 32 > width ? width - 32 : next;
        Vector tint[3], colors[3], luma = load(y + x);
        tints(centred_chroma(u + x / 2), centred_chroma(v + x / 2), &m, tint);
        Vector even = _mm256_mulhi_epi16(_mm256_add_epi16(_mm256_maddubs_epi16(luma, all(8)), black), all(m.luma));
        Vector odd = _mm256_mulhi_epi16(_mm256_add_epi16(_mm256_maddubs_epi16(luma, all(8 << 8)), black), all(m.luma));
        for (int i = 0; i < 3; i++) {
            Vector apart = _mm256_packus_epi16(_mm256_add_epi16(even, tint[i]), _mm256_add_epi16(odd, tint[i]));
            colors[i] = _mm256_shuffle_epi8(apart, in_turn);
        }
        store_colors(colors, rgb, packed, x);
    }
}

typedef __m256 Floats;

INLINE Floats floats(const int16_t *samples, int offset) {
    Vector whole = _mm256_cvtepi16_epi32(_mm_loadu_si128((const void *)samples));
    return _mm256_cvtepi32_ps(_mm256_sub_epi32(whole, _mm256_set1_epi32(offset)));
}

INLINE Floats within(Floats values, float most) {
    return _mm256_min_ps(_mm256_max_ps(values, _mm256_setzero_ps()), _mm256_set1_ps(most));
}

// In three passes over a few pixels, since one long chain of slow steps would leave the CPU waiting.
AVX2 static void tone_map(const int16_t *const yuv[3], const Signal *signal, const ToneCurve *curve,
                          uint8_t *const rgb[3], int width) {
    enum { VECTORS = 8 };
    const Signal s = *signal;
    for (int left = 0; left < width; left += 8 * VECTORS) {
        Floats light[3][VECTORS];
        for (int n = 0, x = left; n < VECTORS; n++, x += 8) {
            Floats luma = floats(yuv[0] + x, 0) * s.luma + s.offset;
            Floats u = floats(yuv[1] + x, 128 << SAMPLE_SHIFT), v = floats(yuv[2] + x, 128 << SAMPLE_SHIFT);
            const Floats wide[3] = {luma + v * s.red_v, luma + (u * s.green_u + v * s.green_v), luma + u * s.blue_u};
            for (int i = 0; i < 3; i++)
                light[i][n] =
                    _mm256_i32gather_ps(curve->light, _mm256_cvttps_epi32(within(wide[i], SIGNAL_LEVELS - 1)), 4);
        }
        for (int n = 0; n < VECTORS; n++) {
            Floats mixed[3];
            for (int i = 0; i < 3; i++) {
                const float *mix = curve->primaries[i];
                mixed[i] = light[0][n] * mix[0] + light[1][n] * mix[1] + light[2][n] * mix[2];
            }
            Floats top = _mm256_max_ps(_mm256_max_ps(mixed[0], mixed[1]), _mm256_max_ps(mixed[2], _mm256_setzero_ps()));
            Floats gain = (top * HABLE_ABOVE[0] + HABLE_ABOVE[1]) * curve->gain /
                          ((top * HABLE_BELOW[0] + HABLE_BELOW[1]) * top + HABLE_BELOW[2]);
            for (int i = 0; i < 3; i++)
                light[i][n] = within(mixed[i] * gain, 1);
        }
        for (int i = 0; i < 3; i++) {
            for (int first = 0; first < VECTORS; first += 4) {
                Vector levels[4];
                for (int n = 0; n < 4; n++) {
                    Floats root = _mm256_sqrt_ps(_mm256_sqrt_ps(light[i][first + n])), level = _mm256_set1_ps(GAMMA[0]);
                    for (int term = 1; term < 5; term++)
                        level = level * root + GAMMA[term];
                    levels[n] = _mm256_cvttps_epi32(level);
                }
                Vector bytes = _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                                   _mm256_packs_epi32(levels[2], levels[3]));
                store(rgb[i] + left + 8 * first,
                      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
            }
        }
    }
}

const Kernels *avx2_kernels(void) {
    static const Kernels kernels = {
        "AVX2", blend_rows, blend_bytes, blend_columns, to_rgb, bytes_to_rgb, to_bytes, reverse, interleave, tone_map,
    };
    return __builtin_cpu_supports("avx2") ? &kernels : NULL;
}

#else

const Kernels *avx2_kernels(void) { return NULL; }

#endif
