// From the planes of a decoded frame to its place in a clip: crop, resize and colour, a strip at a time.
#pragma once

#include "kernels.h"

extern const Kernels *kernels;

// A decoded frame. The last two are FFmpeg's AVColorSpace and AVColorRange.
typedef struct {
    const char *format;
    const uint8_t *planes[3];
    ptrdiff_t strides[3];
    int height, width, colorspace, color_range;
} Frame;

// Bytes [height][width][channels]. Strides may be negative or swapped, which is how frames are flipped and turned.
typedef struct {
    uint8_t *data;
    ptrdiff_t strides[3];
    int height, width, channels;
} Image;

// Along one axis of frames that are `full` long: `length` pixels from `start` are scaled to `scaled`, and the result
// shows those from `shown` on.
typedef struct {
    int full, start, length, scaled, shown;
} Axis;

typedef struct {
    Axis rows, columns;
    int bilinear;           // or else by area
    const ToneCurve *curve; // or NULL
} Geometry;

// How the planes of a format lie in memory. Chroma is smaller than luma by the two shifts.
typedef struct {
    int known, ten_bits, row_shift, column_shift;
} Layout;

Layout layout_of(const char *format);

typedef struct Scaler Scaler;

// Returns whether `out` lies within the geometry, and that within its frames.
int geometry_is_sound(const Geometry *geometry, const Image *out);

// Returns whether `convert_frame` takes frames of this format, and gives what swscale would.
int can_convert(const char *format, const Geometry *geometry, int channels);

// Returns 0, or -1 without memory. `*scaler` starts as NULL, and keeps the tables from one frame to the next.
int convert_frame(Scaler **scaler, const Frame *frame, const Geometry *geometry, const Image *out);

// The same for an image whose pixels lie side by side. Its channels are resized as they are.
int resize_image(Scaler **scaler, const Image *image, const Geometry *geometry, const Image *out);

void free_scaler(Scaler *scaler);
