// Decodes the wanted frames of a sound file, and converts each into its place. Nothing here needs Python.
//
// At the first sign of damage it gives up, and the PyAV back end, which knows what to do then, takes over.
#pragma once

#include <string.h>
#include <sys/types.h>

#include "av1.h"
#include "ffmpeg.h"
#include "pixels.h"

// An array of int64 from the index, which may not be aligned.
typedef struct {
    const char *data;
    int64_t length;
} Column;

static inline int64_t at(Column column, int64_t row) {
    int64_t value;
    memcpy(&value, column.data + row * 8, sizeof value);
    return value;
}

// A file, as its index describes it.
typedef struct {
    Column offsets, sizes, packet_frames, frame_packets;
    const uint8_t *is_key; // for each packet
    int from_timestamps, may_skip, stateless, needs_first_packet;
    int64_t size;
    int descriptor; // or -1, and then `read` gives the bytes
    // These two return 0, or -1 to end the call. `read` also tells why the descriptor has failed, if it does.
    int (*read)(void *caller, int64_t offset, int64_t count, uint8_t *out);
    int (*check_stop)(void *caller);
    void *caller;
} Video;

// Packets that are decoded in a row, as decode/runs.py plans them.
typedef struct {
    long long keyframe, start, end, first, last;
    int drains;
} Run;

typedef struct {
    const Run *runs;
    int64_t count;
    int resumes; // the first run goes on from where the last call ended
} Plan;

// A clip: row `i` gets frame `numbers[i]`, and is left alone if that is negative.
typedef struct {
    Column numbers;
    Geometry geometry;
    Image first_row;
    ptrdiff_t row_stride;
    Scaler *scaler;
} Output;

typedef struct {
    const char *codec, *options;
    const uint8_t *extradata;
    int extradata_size;
    uint32_t tag;
} DecoderSetup;

enum { MOST_HELD = 32 };

// A frame that came out of the decoder before it was asked for.
typedef struct {
    AVFrame *frame;
    int64_t number;
} Held;

typedef struct {
    DecoderSetup setup;
    pid_t process; // that made `context`
    AVCodecContext *context;
    AVPacket *packet;
    AVFrame *frame;
    int *skip_frame; // that option, within `context`

    // The run that it is in.
    int running, draining;
    int unproven; // the keyframe has yet to come out whole
    int64_t keyframe, next_packet, last_out;
    int64_t position;     // frames before this were given, dropped or may have been skipped
    int64_t current;      // the number of the last frame that was reached
    Held held[MOST_HELD]; // in order; those past `held_count` are empty
    int held_count;

    Av1Stream av1;

    uint8_t *block; // bytes of the file
    int64_t block_start, block_size, block_room;
} Decoder;

typedef enum { DONE, DAMAGED, UNSUPPORTED, STOPPED, NO_MEMORY } Status;

typedef struct {
    int64_t decoded;
    double read_seconds, convert_seconds;
} Report;

// Fills those rows of the outputs whose frames lie within the plan.
Status read_frames(Decoder *decoder, const Video *video, Plan plan, Output *outputs, int count, Report *report);

// Returns whether a frame that is known comes out with the right value in each field that is read of it.
int frame_fields_are_right(void);

// Forgets the file, and keeps the codec's buffers for the next.
void leave_file(Decoder *decoder);

void close_decoder(Decoder *decoder);
