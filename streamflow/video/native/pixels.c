#include "pixels.h"

#include <stdlib.h>
#include <string.h>

enum {
    HALF_CHROMA_WIDTH = 128, // narrower results keep chroma for each pixel: there it shows most and costs least
    MAX_SIDE = 1 << 20,      // keeps every offset within a strip in an int
    FULL_RANGE = 2,          // AVCOL_RANGE_JPEG
};

const Kernels *kernels = &portable_kernels;

// How one plane, or both chroma planes, are resized.
typedef struct {
    Taps rows, columns;
    // If there are these, the width is resized first, and with them. That takes half the work, but serves only bytes
    // that shrink little.
    ByteTaps *byte_taps;
    int left, width; // the samples of a source row that are read
    int keeps_width; // then `columns` is not used
} PlaneScaler;

struct Scaler {
    PlaneScaler luma, chroma;
    Layout layout;
    int half_chroma;
    int skipped; // 1 where the result starts at the second of two pixels that share chroma
    int stride, wide_stride;
    int16_t *wide, *scratch, *strips[3];
    uint8_t *bytes[6]; // a row of each channel, and the same reversed
    void *memory;
};

static int min(int a, int b) { return a < b ? a : b; }

static int max(int a, int b) { return a > b ? a : b; }

static int64_t clamp(int64_t value, int64_t least, int64_t most) {
    return value < least ? least : value > most ? most : value;
}

// How much source sample `i` counts for result `x`: by a triangle around the result's centre, or by their overlap.
static int64_t tap_share(const Axis *axis, int triangle, int64_t x, int64_t i) {
    int64_t from = axis->length, to = axis->scaled;
    if (triangle)
        return clamp(2 * (from > to ? from : to) - llabs((2 * i + 1) * to - (2 * x + 1) * from), 0, INT64_MAX);
    return clamp((x + 1) * from, i * to, (i + 1) * to) - clamp(x * from, i * to, (i + 1) * to);
}

// The first and the last source sample with a share in result `x`. They may lie past the edges.
static void tap_range(const Axis *axis, int triangle, int64_t x, int64_t range[2]) {
    int64_t from = axis->length, to = axis->scaled, reach = 2 * (from > to ? from : to);
    if (triangle) { // adding `reach` first keeps the dividend positive, so that it rounds down
        range[0] = ((2 * x + 1) * from - reach - to + 2 * to * reach) / (2 * to) - reach + 1;
        range[1] = ((2 * x + 1) * from + reach - to - 1) / (2 * to);
    } else {
        range[0] = x * from / to;
        range[1] = ((x + 1) * from - 1) / to;
    }
}

static int allocate_taps(Taps *taps, int size, int count) {
    size_t padded = (size_t)size + 8;
    *taps = (Taps){size, count, calloc(padded, sizeof(int32_t)), calloc(padded * (size_t)count, sizeof(Weight))};
    return taps->first && taps->weights ? 0 : -1;
}

// Makes the taps of `size` results, each repeated for `step` channels that lie side by side.
static int make_taps(Taps *taps, const Axis *axis, int bilinear, int size, int step, int one) {
    int triangle = bilinear || axis->scaled > axis->length, count = 1, last = axis->length - 1;
    int64_t range[2];
    for (int x = 0; x < size; x++) {
        tap_range(axis, triangle, axis->shown + x, range);
        int needed = (int)(clamp(range[1], 0, last) - clamp(range[0], 0, last)) + 1;
        count = max(count, needed);
    }
    if (allocate_taps(taps, size * step, count))
        return -1;
    for (int x = 0; x < size; x++) {
        tap_range(axis, triangle, axis->shown + x, range);
        int first = (int)clamp(range[0], 0, axis->length - count);
        Weight *weights = taps->weights + (ptrdiff_t)x * step * count;
        int64_t total = 0, so_far = 0, given = 0;
        for (int64_t i = range[0]; i <= range[1]; i++)
            total += tap_share(axis, triangle, axis->shown + x, i);
        for (int64_t i = range[0]; i <= range[1]; i++) { // rounding the running sum makes the weights add up to 1
            so_far += tap_share(axis, triangle, axis->shown + x, i);
            int64_t due = (so_far * one + total / 2) / total;
            Weight *weight = weights + clamp(i, 0, last) - first; // the edge stands for what lies past it
            weight->both[0] = weight->both[1] = (int16_t)(weight->value - (due - given));
            given = due;
        }
        for (int channel = 0; channel < step; channel++) {
            taps->first[x * step + channel] = (axis->start + first) * step + channel;
            memmove(weights + channel * count, weights, (size_t)count * sizeof *weights);
        }
    }
    return 0;
}

// `full` is the length of a row, which no group of 16 bytes may reach past.
static ByteTaps *pack_taps(const Taps *taps, int full) {
    ByteTaps *packed = calloc(((size_t)taps->size + 15) / 16 * 2, sizeof *packed);
    for (int x = 0; packed && x < taps->size; x++) {
        ByteTaps *four = packed + x / 16 * 2 + x / 4 % 2;
        int half = x / 8 % 2, offset = (int)clamp(taps->first[x - x % 4], 0, full < 16 ? 0 : full - 16);
        four->offsets[half] = offset;
        for (int tap = 0; tap < taps->count; tap++) {
            four->picks[half][x % 4 * 4 + tap] = (uint8_t)(taps->first[x] + tap - offset);
            four->weights[half][x % 4 * 4 + tap] = (int8_t)taps->weights[x * taps->count + tap].value;
        }
    }
    return packed;
}

static int plan_columns(PlaneScaler *plane, const Axis *axis, int bilinear, int size, int step, int is_byte_plane) {
    plane->keeps_width = axis->length == axis->scaled;
    if (plane->keeps_width) {
        plane->left = (axis->start + axis->shown) * step;
        plane->width = size * step;
        return 0;
    }
    Taps *taps = &plane->columns;
    int few_taps = is_byte_plane && axis->length <= (bilinear ? 2 : 3) * axis->scaled;
    if (make_taps(taps, axis, bilinear, size, step, few_taps ? 1 << SAMPLE_SHIFT : WEIGHT_ONE))
        return -1;
    if (few_taps) {
        plane->width = axis->full;
        return (plane->byte_taps = pack_taps(taps, axis->full)) ? 0 : -1;
    }
    plane->left = taps->first[0];
    plane->width = taps->first[taps->size - 1] + (taps->count - 1) * step + 1 - plane->left;
    for (int x = 0; x < taps->size; x++)
        taps->first[x] -= plane->left;
    return 0;
}

static int is_resized(const Geometry *g) {
    return g->rows.length != g->rows.scaled || g->columns.length != g->columns.scaled;
}

// At an odd offset, chroma starts one luma pixel early.
static Axis of_chroma(const Axis *axis, int shift, int scaled, int shown) {
    return (Axis){(axis->full + shift) >> shift, axis->start >> shift, (axis->length + shift) >> shift, scaled, shown};
}

static int plan_chroma(Scaler *scaler, const Geometry *g, int height, int width) {
    const Axis rows = of_chroma(&g->rows, scaler->layout.row_shift, g->rows.scaled, g->rows.shown);
    int half = scaler->half_chroma, shown = (g->columns.shown - scaler->skipped) >> half;
    const Axis columns = of_chroma(&g->columns, scaler->layout.column_shift, (g->columns.scaled + half) >> half, shown);
    if (make_taps(&scaler->chroma.rows, &rows, g->bilinear, height, 1, WEIGHT_ONE))
        return -1;
    return plan_columns(&scaler->chroma, &columns, g->bilinear, (width + half) >> half, 1, !scaler->layout.ten_bits);
}

// A whole number of cache lines, and an odd one, so that the rows of a strip don't compete for the same sets.
static int row_stride(int samples) { return ((samples + ROW_SLACK + 31) / 32 | 1) * 32; }

// How many source rows make `count` rows from `top` on.
static int rows_needed(const Taps *rows, int top, int count) {
    return rows->first[top + count - 1] + rows->count - rows->first[top];
}

static int scratch_rows(const PlaneScaler *plane) {
    int most = 0;
    for (int top = 0; plane->byte_taps && top < plane->rows.size; top += STRIP_ROWS)
        most = max(most, rows_needed(&plane->rows, top, min(STRIP_ROWS, plane->rows.size - top)));
    return most;
}

static int allocate_strips(Scaler *scaler, int width) {
    const PlaneScaler *luma = &scaler->luma, *chroma = &scaler->chroma;
    int source_width = max(luma->byte_taps ? 0 : luma->width, chroma->byte_taps ? 0 : chroma->width);
    size_t wide = (size_t)(scaler->wide_stride = row_stride(source_width)) * STRIP_ROWS;
    size_t row = (size_t)(scaler->stride = row_stride(width)), strip = row * STRIP_ROWS;
    size_t scratch = wide + row * (size_t)max(scratch_rows(luma), scratch_rows(chroma));
    if (!(scaler->memory = calloc(1, (wide + scratch + 3 * strip) * sizeof(int16_t) + 6 * row + 64)))
        return -1;
    scaler->wide = (int16_t *)(((uintptr_t)scaler->memory + 63) & ~(uintptr_t)63);
    scaler->scratch = scaler->wide + wide;
    for (size_t plane = 0; plane < 3; plane++)
        scaler->strips[plane] = scaler->scratch + scratch + plane * strip;
    for (size_t number = 0; number < 6; number++)
        scaler->bytes[number] = (uint8_t *)(scaler->strips[2] + strip) + number * row;
    return 0;
}

// Either for the planes of a frame, or for an image whose channels lie side by side.
static Scaler *make_scaler(const Geometry *g, const Image *out, Layout layout) {
    int is_frame = layout.known, ten_bits = layout.ten_bits;
    int step = is_frame ? 1 : out->channels, has_chroma = is_frame && (out->channels == 3 || g->curve);
    Scaler *scaler = calloc(1, sizeof *scaler);
    if (!scaler)
        return NULL;
    int even = !((g->rows.scaled | g->columns.scaled) & 1);
    scaler->layout = layout;
    scaler->half_chroma =
        has_chroma && !ten_bits && !g->curve && even && (!is_resized(g) || g->columns.scaled >= HALF_CHROMA_WIDTH);
    scaler->skipped = scaler->half_chroma & g->columns.shown;
    int width = out->width + scaler->skipped;
    Axis columns = g->columns;
    columns.shown -= scaler->skipped;
    if (make_taps(&scaler->luma.rows, &g->rows, g->bilinear, out->height, 1, WEIGHT_ONE) ||
        plan_columns(&scaler->luma, &columns, g->bilinear, width, step, is_frame && !ten_bits) ||
        (has_chroma && (is_resized(g) || g->curve) && plan_chroma(scaler, g, out->height, width)) ||
        allocate_strips(scaler, width * step)) {
        free_scaler(scaler);
        return NULL;
    }
    return scaler;
}

void free_scaler(Scaler *scaler) {
    if (!scaler)
        return;
    const Taps all[] = {scaler->luma.rows, scaler->luma.columns, scaler->chroma.rows, scaler->chroma.columns};
    for (int number = 0; number < 4; number++) {
        free(all[number].first);
        free(all[number].weights);
    }
    free(scaler->luma.byte_taps);
    free(scaler->chroma.byte_taps);
    free(scaler->memory);
    free(scaler);
}

// Makes `count` rows of the resized plane, from row `top` on.
static void scale_strip(const Scaler *scaler, const PlaneScaler *plane, const uint8_t *data, ptrdiff_t stride, int step,
                        int top, int count, int16_t *strip) {
    Rows source = {data + (plane->left << scaler->layout.ten_bits), stride, 0, plane->width,
                   scaler->layout.ten_bits ? TEN_BITS : EIGHT_BITS};
    if (plane->byte_taps) {
        int first = plane->rows.first[top], size = plane->columns.size;
        source.data += first * stride;
        kernels->blend_bytes(&source, rows_needed(&plane->rows, top, count), plane->byte_taps, size, scaler->scratch,
                             scaler->stride);
        source = (Rows){(const uint8_t *)scaler->scratch, 2 * scaler->stride, first, size, SAMPLES};
    }
    if (plane->byte_taps || plane->keeps_width) {
        kernels->blend_rows(&source, &plane->rows, top, count, strip, scaler->stride);
        return;
    }
    kernels->blend_rows(&source, &plane->rows, top, count, scaler->wide, scaler->wide_stride);
    kernels->blend_columns(scaler->wide, scaler->wide_stride, plane->width, &plane->columns, step, scaler->scratch,
                           strip, scaler->stride);
}

// Writes the finished row `y`, which waits in `scaler->bytes` with each channel apart.
static void write_row(const Scaler *scaler, const Image *out, int y) {
    uint8_t *to = out->data + y * out->strides[0];
    ptrdiff_t across = out->strides[1], apart = out->strides[2];
    int width = out->width, count = out->channels;
    const uint8_t *channels[3];
    for (int channel = 0; channel < count; channel++) {
        const uint8_t *row = scaler->bytes[channel] + scaler->skipped;
        if (across < 0) {
            kernels->reverse(row, scaler->bytes[3 + channel], width);
            row = scaler->bytes[3 + channel];
        }
        channels[apart < 0 ? count - 1 - channel : channel] = row;
    }
    if (across < 0)
        to += (width - 1) * across, across = -across;
    if (apart < 0)
        to += (count - 1) * apart, apart = -apart;
    if (count == 3 && across == 3 && apart == 1) {
        kernels->interleave(channels, to, width);
        return;
    }
    for (int channel = 0; channel < count; channel++) {
        if (across == 1)
            memcpy(to + channel * apart, channels[channel], (size_t)width);
        else
            for (int x = 0; x < width; x++)
                to[channel * apart + x * across] = channels[channel][x];
    }
}

static int16_t gain(double value) { return (int16_t)(value * 8192 + (value < 0 ? -0.5 : 0.5)); }

// Those of red and blue in luma.
typedef struct {
    double red, blue;
} Shares;

static Shares shares_of(int colorspace) {
    switch (colorspace) {
    case 1: return (Shares){0.2126, 0.0722}; // BT.709
    case 4: return (Shares){0.30, 0.11};     // FCC
    case 7: return (Shares){0.212, 0.087};   // SMPTE 240M
    case 9:
    case 10: return (Shares){0.2627, 0.0593}; // BT.2020
    default: return (Shares){0.299, 0.114};
    }
}

static Signal make_signal(int colorspace, int full_range, int ten_bits) {
    double red = shares_of(colorspace).red, blue = shares_of(colorspace).blue, green = 1 - red - blue;
    double top = ten_bits ? 255.75 : 255, unit = (SIGNAL_LEVELS - 1.0) / (1 << SAMPLE_SHIFT);
    double luma = unit / (full_range ? top : 219), chroma = 2 * unit / (full_range ? top : 224);
    return (Signal){
        .luma = (float)luma,
        .offset = (float)(0.5 - (full_range ? 0 : luma * (16 << SAMPLE_SHIFT))),
        .red_v = (float)(chroma * (1 - red)),
        .green_u = (float)(-chroma * (1 - blue) * blue / green),
        .green_v = (float)(-chroma * (1 - red) * red / green),
        .blue_u = (float)(chroma * (1 - blue)),
    };
}

// With `whole_levels`, every term is cut to a whole level. That is how swscale makes RGB from half chroma.
static Matrix make_matrix(int colorspace, int full_range, int whole_levels) {
    double red = shares_of(colorspace).red, blue = shares_of(colorspace).blue;
    double chroma = full_range ? 2 : 2 * 255.0 / 224, green = 1 - red - blue;
    int half_level = whole_levels << (SAMPLE_SHIFT - 1);
    return (Matrix){
        .luma_add = (int16_t)(half_level - (full_range ? 0 : 16 << SAMPLE_SHIFT)),
        .chroma_add = (int16_t)(half_level - (128 << SAMPLE_SHIFT)),
        .mask = whole_levels ? -(1 << SAMPLE_SHIFT) : -1,
        .shift_in = whole_levels ? 4 : 0,
        .luma = gain(full_range ? 1 : 255.0 / 219),
        .red_v = gain(chroma * (1 - red)),
        .green_u = gain(-chroma * (1 - blue) * blue / green),
        .green_v = gain(-chroma * (1 - red) * red / green),
        .blue_u = gain(chroma * (1 - blue)),
        .rounding = whole_levels ? 0 : 9, // half a level, and what the products lost
        .shift_out = whole_levels ? 0 : 4,
    };
}

static int axis_is_sound(const Axis *a, int size) {
    return a->start >= 0 && a->length > 0 && a->length <= MAX_SIDE && a->full <= MAX_SIDE &&
           a->start <= (int64_t)a->full - a->length && a->shown >= 0 && size > 0 && a->scaled <= MAX_SIDE &&
           a->shown <= (int64_t)a->scaled - size;
}

int geometry_is_sound(const Geometry *g, const Image *out) {
    int whole = g->rows.length == g->rows.full && g->columns.length == g->columns.full;
    return axis_is_sound(&g->rows, out->height) && axis_is_sound(&g->columns, out->width) && (whole || is_resized(g));
}

Layout layout_of(const char *format) {
    if (strncmp(format, "yuv", 3))
        return (Layout){0};
    format += format[3] == 'j' ? 4 : 3;
    int both = !strncmp(format, "420p", 4), across = both || !strncmp(format, "422p", 4);
    if (!across && strncmp(format, "444p", 4))
        return (Layout){0};
    int ten_bits = !strcmp(format + 4, "10le");
    return (Layout){ten_bits || !format[4], ten_bits, both, across};
}

int can_convert(const char *format, const Geometry *g, int channels) {
    Layout layout = layout_of(format);
    if (!layout.known || g->curve)
        return layout.known;
    if (!layout.row_shift || layout.ten_bits)
        return layout.row_shift && is_resized(g);
    // swscale interpolates the chroma of odd-sized and 10-bit frames, and unresized frames must equal its own.
    return is_resized(g) || channels == 1 || !((g->rows.full | g->columns.full) & 1);
}

// Returns row `y` if the colour kernels can write it themselves, and else NULL.
static uint8_t *packed_row(const Scaler *scaler, const Image *out, int y) {
    int whole_pairs = !scaler->skipped && !(scaler->half_chroma & out->width);
    int packed = out->channels == 3 && out->strides[1] == 3 && out->strides[2] == 1;
    return whole_pairs && packed ? out->data + y * out->strides[0] : NULL;
}

// Unresized colour needs no strips: each row is made from the planes as they are.
static void color_rows(const Scaler *scaler, const Frame *frame, const Geometry *g, const Matrix *matrix,
                       const Image *out) {
    int left = g->columns.shown - scaler->skipped, width = (out->width + scaler->skipped + 1) & ~1;
    for (int y = 0; y < out->height; y++) {
        const uint8_t *yuv[3];
        for (int plane = 0; plane < 3; plane++)
            yuv[plane] =
                frame->planes[plane] + ((g->rows.shown + y) >> !!plane) * frame->strides[plane] + (left >> !!plane);
        uint8_t *packed = packed_row(scaler, out, y);
        kernels->bytes_to_rgb(yuv, matrix, scaler->bytes, packed, width);
        if (!packed)
            write_row(scaler, out, y);
    }
}

// The frame is scaled before it is tone-mapped, which costs far less.
static void tone_map_rows(const Scaler *scaler, const Frame *frame, const Signal *signal, const ToneCurve *curve,
                          const Image *out) {
    uint8_t *const *rgb = scaler->bytes;
    for (int top = 0; top < out->height; top += STRIP_ROWS) {
        int count = min(STRIP_ROWS, out->height - top);
        for (int plane = 0; plane < 3; plane++)
            scale_strip(scaler, plane ? &scaler->chroma : &scaler->luma, frame->planes[plane], frame->strides[plane], 1,
                        top, count, scaler->strips[plane]);
        for (int y = 0; y < count; y++) {
            int at = y * scaler->stride, width = out->width;
            const int16_t *const yuv[3] = {scaler->strips[0] + at, scaler->strips[1] + at, scaler->strips[2] + at};
            kernels->tone_map(yuv, signal, curve, rgb, width);
            uint8_t *restrict red = rgb[0], *restrict green = rgb[1], *restrict blue = rgb[2];
            if (out->channels == 1) // BT.601's mix
                for (int x = 0; x < width; x++)
                    red[x] = (uint8_t)((77 * red[x] + 150 * green[x] + 29 * blue[x] + 128) >> 8);
            write_row(scaler, out, top + y);
        }
    }
}

int convert_frame(Scaler **kept, const Frame *frame, const Geometry *geometry, const Image *out) {
    Layout layout = layout_of(frame->format);
    int colored = out->channels == 3;
    if (!*kept || memcmp(&(*kept)->layout, &layout, sizeof layout)) {
        free_scaler(*kept);
        if (!(*kept = make_scaler(geometry, out, layout)))
            return -1;
    }
    const Scaler *scaler = *kept;
    int full_range = frame->color_range == FULL_RANGE || frame->format[3] == 'j', width = out->width + scaler->skipped;
    if (geometry->curve) {
        const Signal signal = make_signal(frame->colorspace, full_range, layout.ten_bits);
        tone_map_rows(scaler, frame, &signal, geometry->curve, out);
        return 0;
    }
    const Matrix matrix = make_matrix(frame->colorspace, full_range, scaler->half_chroma);
    if (colored && !is_resized(geometry)) {
        color_rows(scaler, frame, geometry, &matrix, out);
        return 0;
    }
    int16_t black = full_range ? 0 : 16 << SAMPLE_SHIFT, gray_gain = full_range ? 16384 : 16384 * 255 / 219;
    for (int top = 0; top < out->height; top += STRIP_ROWS) {
        int count = min(STRIP_ROWS, out->height - top);
        for (int plane = 0; plane < out->channels; plane++)
            scale_strip(scaler, plane ? &scaler->chroma : &scaler->luma, frame->planes[plane], frame->strides[plane], 1,
                        top, count, scaler->strips[plane]);
        for (int y = 0; y < count; y++) {
            int at = y * scaler->stride;
            const int16_t *const yuv[3] = {scaler->strips[0] + at, scaler->strips[1] + at, scaler->strips[2] + at};
            uint8_t *packed = packed_row(scaler, out, top + y);
            if (colored)
                kernels->to_rgb(yuv, scaler->half_chroma, &matrix, scaler->bytes, packed, width);
            else
                kernels->to_bytes(yuv[0], black, gray_gain, scaler->bytes[0], width);
            if (!packed)
                write_row(scaler, out, top + y);
        }
    }
    return 0;
}

int resize_image(Scaler **kept, const Image *image, const Geometry *geometry, const Image *out) {
    int step = out->channels, width = out->width * step;
    if (!*kept && !(*kept = make_scaler(geometry, out, (Layout){0})))
        return -1;
    const Scaler *scaler = *kept;
    for (int top = 0; top < out->height; top += STRIP_ROWS) {
        int count = min(STRIP_ROWS, out->height - top);
        scale_strip(scaler, &scaler->luma, image->data, image->strides[0], step, top, count, scaler->strips[0]);
        for (int y = 0; y < count; y++) {
            kernels->to_bytes(scaler->strips[0] + y * scaler->stride, 0, 16384, scaler->bytes[0], width);
            memcpy(out->data + (top + y) * out->strides[0], scaler->bytes[0], (size_t)width);
        }
    }
    return 0;
}
