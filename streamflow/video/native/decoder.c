#include "decoder.h"

#include <limits.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    BLOCK_BYTES = 1 << 18,
    PACKETS_AHEAD = 8, // past a wanted frame's own, to push it out of the decoder
};
static const int END_OF_FRAMES = -0x20464f45; // AVERROR_EOF
static const int64_t NO_STOP = INT64_MAX;
static const double CHECK_STOP_SECONDS = 0.1; // each check takes the GIL

typedef struct {
    int64_t number;
    Output *output;
    int64_t row;
    int64_t key;  // which of the keyframes to start at
    int64_t end;  // the last packet that is needed before the next seek
    int64_t stop; // the same, if the decoder is to be drained there
} Wanted;

// One call of `read_frames`.
typedef struct {
    Decoder *decoder;
    const Video *video;
    Report *report;
    Wanted *wanted;
    int64_t count;
    double next_check;
} Reading;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

static int64_t seek_cost(const Video *video) { return video->stateless ? 1 : 4; } // in packets decoded

static void drop_held(Decoder *d) {
    while (d->held_count)
        ffmpeg.av_frame_unref(d->held[--d->held_count].frame);
}

static void close_codec(Decoder *d) {
    drop_held(d);
    if (d->context && d->process == getpid()) // in a forked child its threads are gone, and freeing would wait for them
        ffmpeg.avcodec_free_context(&d->context);
    d->context = NULL;
    d->running = d->skipping = 0;
}

static Status open_codec(Decoder *d) {
    const AVCodec *codec = ffmpeg.avcodec_find_decoder_by_name(d->setup.codec);
    if (!codec)
        return UNSUPPORTED;
    d->process = getpid();
    d->context = ffmpeg.avcodec_alloc_context3(codec);
    d->packet = d->packet ? d->packet : ffmpeg.av_packet_alloc();
    d->frame = d->frame ? d->frame : ffmpeg.av_frame_alloc();
    AVCodecParameters *parameters = ffmpeg.avcodec_parameters_alloc();
    Status status = NO_MEMORY;
    if (d->context && d->packet && d->frame && parameters) {
        *parameters = (AVCodecParameters){.codec_type = codec->type, .codec_id = codec->id, .codec_tag = d->setup.tag};
        if (d->setup.extradata_size) {
            parameters->extradata = (uint8_t *)d->setup.extradata; // lent: the context takes a copy
            parameters->extradata_size = d->setup.extradata_size;
        }
        int failed = ffmpeg.avcodec_parameters_to_context(d->context, parameters) < 0 ||
                     ffmpeg.av_set_options_string(d->context, d->setup.options, "=", ":") < 0 ||
                     ffmpeg.avcodec_open2(d->context, codec, NULL) < 0;
        parameters->extradata = NULL;
        status = failed ? UNSUPPORTED : DONE;
    }
    ffmpeg.avcodec_parameters_free(&parameters);
    if (status != DONE)
        close_codec(d);
    return status;
}

static int lies_in_file(const Video *video, int64_t packet) {
    int64_t offset = at(video->offsets, packet), size = at(video->sizes, packet);
    return size > 0 && size < INT_MAX / 2 && offset >= 0 && offset <= video->size - size;
}

static Status read_bytes(const Video *video, int64_t offset, int64_t count, uint8_t *out) {
    if (video->descriptor < 0)
        return video->read(video->caller, offset, count, out) ? STOPPED : DONE;
    while (count > 0) {
        ssize_t got = pread(video->descriptor, out, (size_t)count, (off_t)offset);
        if (got == 0 || (got < 0 && errno != EINTR))
            return DAMAGED;
        if (got > 0)
            out += got, offset += got, count -= got;
    }
    return DONE;
}

// Reads packet `first`, and as many of those up to `last` as lie close behind it.
static Status read_block(Reading *r, int64_t first, int64_t last) {
    Decoder *d = r->decoder;
    const Video *video = r->video;
    int64_t start = at(video->offsets, first), size = at(video->sizes, first);
    for (int64_t packet = first + 1; packet <= last && packet < video->sizes.length; packet++) {
        if (!lies_in_file(video, packet))
            break;
        int64_t offset = at(video->offsets, packet) - start, end = offset + at(video->sizes, packet);
        if (offset < 0 || end > BLOCK_BYTES)
            break;
        size = max(size, end);
    }
    d->block_size = 0;
    if (size > d->block_room) {
        free(d->block);
        d->block = malloc((size_t)size);
        d->block_room = d->block ? size : 0;
        if (!d->block)
            return NO_MEMORY;
    }
    double began = now();
    Status status = read_bytes(video, start, size, d->block);
    r->report->read_seconds += now() - began;
    if (status == DONE)
        d->block_start = start, d->block_size = size;
    return status;
}

// Fills the decoder's packet. It carries its number as its timestamp, and so will its frame.
static Status load_packet(Reading *r, int64_t number, int64_t last_needed) {
    Decoder *d = r->decoder;
    if (!lies_in_file(r->video, number))
        return DAMAGED;
    int64_t offset = at(r->video->offsets, number), size = at(r->video->sizes, number);
    if (offset < d->block_start || offset + size > d->block_start + d->block_size) {
        Status status = read_block(r, number, last_needed);
        if (status != DONE)
            return status;
    }
    ffmpeg.av_packet_unref(d->packet);
    if (ffmpeg.av_new_packet(d->packet, (int)size) < 0)
        return NO_MEMORY;
    memcpy(d->packet->data, d->block + (offset - d->block_start), (size_t)size);
    d->packet->pts = number;
    d->packet->flags = r->video->is_key[number] ? AV_PACKET_KEY : 0;
    return DONE;
}

// HEVC's decoder keeps finished frames through a flush, and would give them for the next run's. So take them first.
static void flush(Decoder *d) {
    while (ffmpeg.avcodec_receive_frame(d->context, d->frame) >= 0)
        ffmpeg.av_frame_unref(d->frame);
    ffmpeg.avcodec_flush_buffers(d->context);
}

// Lets a new decoder learn the settings that only the first packet holds.
static Status prime(Reading *r) {
    Decoder *d = r->decoder;
    Status status = load_packet(r, 0, 0);
    if (status != DONE)
        return status;
    if (ffmpeg.avcodec_send_packet(d->context, d->packet) < 0 || ffmpeg.avcodec_send_packet(d->context, NULL) < 0)
        return DAMAGED;
    flush(d);
    return DONE;
}

static Status seek(Reading *r, int64_t key) {
    Decoder *d = r->decoder;
    const Video *video = r->video;
    int64_t start = at(video->key_packets, key);
    drop_held(d);
    if (d->context && video->stateless) {
        flush(d);
    } else {
        close_codec(d);
        Status status = open_codec(d);
        if (status == DONE && start && video->needs_first_packet)
            status = prime(r);
        if (status != DONE)
            return status;
    }
    d->running = 1;
    d->draining = 0;
    d->key = key;
    d->unproven = key > 0 && video->from_timestamps;
    d->next_packet = start;
    d->position = at(video->keyframes, key);
    d->last_out = d->current = d->position - 1;
    return DONE;
}

static int by_number(const void *one, const void *other) {
    int64_t a = ((const Wanted *)one)->number, b = ((const Wanted *)other)->number;
    return (a > b) - (a < b);
}

// Returns whether an H.264 packet is plainly a picture that no other refers to.
static int is_disposable(const Decoder *d) {
    const uint8_t *data = d->packet->data, *settings = d->setup.extradata;
    int length_bytes = d->setup.extradata_size > 4 && settings[0] == 1 ? (settings[4] & 3) + 1 : 0;
    for (int64_t place = 0, size = d->packet->size; place + (length_bytes ? length_bytes : 3) < size;) {
        int64_t length = 0;
        if (length_bytes) {
            for (int i = 0; i < length_bytes; i++)
                length = length << 8 | data[place++];
        } else if (memcmp(data + place, "\0\0\1", 3)) {
            place++;
            continue;
        } else {
            place += 3;
        }
        int kind = data[place] & 31;
        if (kind >= 1 && kind <= 5)
            return data[place] == 1;
        place += length;
    }
    return 0;
}

// Tells the decoder whether it may leave the next packet out, should no other frame depend on it.
static void choose_skipping(Reading *r) {
    Decoder *d = r->decoder;
    const Wanted frame = {.number = at(r->video->packet_frames, d->next_packet)};
    // A frame past the last wanted one is never skipped: the next call may ask for it.
    int skip = frame.number < r->wanted[r->count - 1].number &&
               !bsearch(&frame, r->wanted, (size_t)r->count, sizeof frame, by_number);
    if (skip && !strcmp(d->setup.codec, "h264")) // while it skips, that decoder says nothing of a lost frame
        skip = is_disposable(d);
    if (skip != d->skipping)
        ffmpeg.av_opt_set_int(d->context, "skip_frame", skip ? AV_DISCARD_NONREF : AV_DISCARD_DEFAULT, 0);
    d->skipping = skip;
    if (skip)
        d->position = max(d->position, frame.number + 1);
}

// The frames just before an open GOP's keyframe are expected to fail after a seek.
static Status after_error(const Reading *r, int error) {
    const Decoder *d = r->decoder;
    int64_t keyframe = at(r->video->keyframes, d->key);
    int leading = d->key && d->next_packet && at(r->video->packet_frames, d->next_packet - 1) < keyframe;
    int expected = leading && d->last_out < keyframe && !d->draining && error != -ENOMEM;
    return expected ? DONE : DAMAGED;
}

// Gives the decoder one more packet, or drains it if no more are needed.
static Status feed(Reading *r, const Wanted *wanted) {
    Decoder *d = r->decoder;
    if (d->draining)
        return DAMAGED;
    if (now() > r->next_check) {
        if (r->video->check_stop(r->video->caller))
            return STOPPED;
        r->next_check = now() + CHECK_STOP_SECONDS;
    }
    d->draining = d->next_packet > wanted->stop || d->next_packet >= r->video->sizes.length;
    if (!d->draining) {
        int64_t last_needed = wanted->stop == NO_STOP ? wanted->end + PACKETS_AHEAD : wanted->stop;
        Status status = load_packet(r, d->next_packet, last_needed);
        if (status != DONE)
            return status;
        if (r->video->may_skip)
            choose_skipping(r);
        d->next_packet++;
    }
    int error = ffmpeg.avcodec_send_packet(d->context, d->draining ? NULL : d->packet);
    return error < 0 ? after_error(r, error) : DONE;
}

// The number of the frame that has just come out, which is negative if it is never shown.
static int64_t frame_number(const Decoder *d, const Video *video) {
    int64_t packet = d->frame->pts, next = d->last_out + 1;
    if (packet < 0 || packet >= video->packet_frames.length)
        return next;
    int64_t number = at(video->packet_frames, packet);
    int gave_several =
        number >= 0 && number < next && next < video->frame_packets.length && at(video->frame_packets, next) == packet;
    return gave_several ? next : number;
}

// Decodes until the next frame is in `decoder->frame` and `last_out` is its number, or the run is over.
static Status receive(Reading *r, const Wanted *wanted) {
    Decoder *d = r->decoder;
    int64_t keyframe = at(r->video->keyframes, d->key);
    for (;;) {
        int error = ffmpeg.avcodec_receive_frame(d->context, d->frame);
        if (error == END_OF_FRAMES && d->draining) {
            d->last_out = INT64_MAX;
            return DONE;
        }
        if (error < 0) {
            Status status = error == AV_AGAIN ? feed(r, wanted) : after_error(r, error);
            if (status != DONE)
                return status;
            continue;
        }
        r->report->decoded++;
        int64_t number = frame_number(d, r->video);
        if (number < keyframe)
            continue;
        int flags = frame_field(d->frame, ffmpeg.offsets.flags);
        int corrupt = flags & AV_FRAME_CORRUPT || frame_field(d->frame, ffmpeg.offsets.decode_error_flags);
        if (corrupt || number <= d->last_out || (d->unproven && (number != keyframe || !(flags & AV_FRAME_KEY))))
            return DAMAGED;
        d->unproven = 0;
        d->last_out = number;
        return DONE;
    }
}

// Gets the wanted frame into `decoder->frame`.
static Status reach(Reading *r, const Wanted *wanted) {
    Decoder *d = r->decoder;
    while (d->current < wanted->number) {
        if (d->held_count) {
            Held first = d->held[0];
            memmove(d->held, d->held + 1, (size_t)--d->held_count * sizeof first);
            ffmpeg.av_frame_unref(d->frame);
            d->held[d->held_count].frame = d->frame;
            d->frame = first.frame, d->current = first.number;
            continue;
        }
        Status status = receive(r, wanted);
        if (status != DONE)
            return status;
        d->current = d->last_out;
    }
    return d->current == wanted->number ? DONE : DAMAGED;
}

// A frame comes out before the later ones that it refers to, and their damage shows only when they do. So after the
// last wanted frame of a run, this decodes until those are out too, and holds them for the next call.
static Status check_references(Reading *r, const Wanted *last) {
    Decoder *d = r->decoder;
    int64_t newest = 0;
    for (int64_t packet = max(last->end - MOST_HELD, 0); packet <= last->end; packet++)
        newest = max(newest, at(r->video->packet_frames, packet));
    while (d->last_out < newest && d->held_count < MOST_HELD) {
        AVFrame *empty = d->held[d->held_count].frame;
        if (!empty && !(empty = d->held[d->held_count].frame = ffmpeg.av_frame_alloc()))
            return NO_MEMORY;
        Status status = receive(r, last);
        if (status != DONE)
            return status;
        d->held[d->held_count++] = (Held){d->frame, d->last_out};
        d->frame = empty;
    }
    return DONE;
}

static Status write_frame(Reading *r, const Wanted *wanted) {
    const AVFrame *decoded = r->decoder->frame;
    const Frame frame = {
        .format = ffmpeg.av_get_pix_fmt_name(decoded->format),
        .planes = {decoded->data[0], decoded->data[1], decoded->data[2]},
        .strides = {decoded->linesize[0], decoded->linesize[1], decoded->linesize[2]},
        .height = decoded->height,
        .width = decoded->width,
        .colorspace = frame_field(decoded, ffmpeg.offsets.colorspace),
        .color_range = frame_field(decoded, ffmpeg.offsets.color_range),
    };
    Output *output = wanted->output;
    const Geometry *geometry = &output->geometry;
    Image row = output->first_row;
    row.data += wanted->row * output->row_stride;
    if (!frame.format || !can_convert(frame.format, geometry, row.channels) || frame.height != geometry->rows.full ||
        frame.width != geometry->columns.full)
        return UNSUPPORTED;
    double began = now();
    int failed = convert_frame(&output->scaler, &frame, geometry, &row);
    r->report->convert_seconds += now() - began;
    return failed ? NO_MEMORY : DONE;
}

// Returns which of the keyframes is the last at or before a frame.
static int64_t key_before(const Video *video, int64_t number) {
    int64_t low = 0, high = video->keyframes.length;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        *(at(video->keyframes, middle) <= number ? &low : &high) = middle;
    }
    return low;
}

// Groups the wanted frames into runs. Draining at the end of one saves the packets that would push its frames out.
static Status plan_runs(Reading *r, int final) {
    const Video *video = r->video;
    Wanted *wanted = r->wanted;
    int64_t end = 0;
    for (Wanted *each = wanted; each < wanted + r->count; each++) {
        if (each->number >= video->frame_packets.length)
            return DAMAGED;
        each->key = key_before(video, each->number);
        each->end = end = max(end, at(video->frame_packets, each->number));
        int64_t start = at(video->key_packets, each->key), keyframe = at(video->keyframes, each->key);
        if (end >= video->sizes.length || start < 0 || start > end || keyframe < 0 || keyframe > each->number)
            return DAMAGED;
    }
    int drains = final;
    for (int64_t i = r->count - 1; i >= 0; i--) {
        wanted[i].end = end;
        wanted[i].stop = drains && video->from_timestamps ? end : NO_STOP;
        if (i && at(video->key_packets, wanted[i].key) > wanted[i - 1].end + seek_cost(video))
            end = wanted[i - 1].end, drains = 1;
    }
    return DONE;
}

static int needs_seek(const Reading *r, const Wanted *wanted) {
    const Decoder *d = r->decoder;
    if (!d->running || d->key >= r->video->keyframes.length || (wanted == r->wanted && wanted->number < d->position))
        return 1;
    if (d->draining)
        return at(r->video->frame_packets, wanted->number) >= d->next_packet;
    return at(r->video->key_packets, wanted->key) >= d->next_packet + seek_cost(r->video);
}

static Status read_wanted(Reading *r, int final) {
    Decoder *d = r->decoder;
    Status status = plan_runs(r, final);
    for (const Wanted *each = r->wanted; status == DONE && each < r->wanted + r->count; each++) {
        if (needs_seek(r, each)) {
            status = each > r->wanted ? check_references(r, each - 1) : DONE;
            status = status == DONE ? seek(r, each->key) : status;
        }
        if (status == DONE)
            status = reach(r, each);
        if (status == DONE)
            status = write_frame(r, each);
        d->position = max(d->position, each->number + 1);
    }
    return status == DONE && r->count ? check_references(r, r->wanted + r->count - 1) : status;
}

Status read_frames(Decoder *decoder, const Video *video, Output *outputs, int count, int final, Report *report) {
    size_t rows = 1;
    for (int i = 0; i < count; i++)
        rows += (size_t)outputs[i].numbers.length;
    Reading r = {decoder, video, report, malloc(rows * sizeof(Wanted)), 0, now() + CHECK_STOP_SECONDS};
    if (!r.wanted)
        return NO_MEMORY;
    for (Output *output = outputs; output < outputs + count; output++) {
        for (int64_t row = 0; row < output->numbers.length; row++) {
            int64_t number = at(output->numbers, row);
            if (number >= 0)
                r.wanted[r.count++] = (Wanted){.number = number, .output = output, .row = row};
        }
    }
    qsort(r.wanted, (size_t)r.count, sizeof(Wanted), by_number);
    if (decoder->context && decoder->process != getpid())
        close_codec(decoder);
    Status status = read_wanted(&r, final);
    if (decoder->frame)
        ffmpeg.av_frame_unref(decoder->frame);
    if (status != DONE)
        close_codec(decoder);
    for (int i = 0; i < count; i++)
        free_scaler(outputs[i].scaler);
    free(r.wanted);
    return status;
}

void leave_file(Decoder *decoder) {
    drop_held(decoder);
    decoder->running = 0;
    decoder->position = decoder->block_size = 0;
}

void close_decoder(Decoder *decoder) {
    close_codec(decoder);
    ffmpeg.av_packet_free(&decoder->packet);
    ffmpeg.av_frame_free(&decoder->frame);
    for (int i = 0; i < MOST_HELD; i++)
        ffmpeg.av_frame_free(&decoder->held[i].frame);
    free(decoder->block);
    *decoder = (Decoder){.setup = decoder->setup};
}
