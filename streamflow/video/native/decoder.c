#include "decoder.h"

#include <limits.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    BLOCK_BYTES = 1 << 18,
    SURVEYED_BYTES = 1 << 22, // of AV1, whose headers are read ahead of decoding
    SURVEYED_PACKETS = 512,
    PACKETS_AHEAD = 8, // past a wanted frame's own, to push it out of the decoder
};
static const int END_OF_FRAMES = -0x20464f45; // AVERROR_EOF
static const double CHECK_STOP_SECONDS = 0.1; // each check takes the GIL

typedef struct {
    int64_t number;
    Output *output;
    int64_t row;
} Wanted;

// One call of `read_frames`.
typedef struct {
    Decoder *decoder;
    const Video *video;
    Report *report;
    Wanted *wanted;
    int64_t count;
    double next_check;
    const Run *run;
    Av1Packet *survey; // of the packets from `survey_start` up to `survey_end`, or NULL for another codec
    int64_t survey_start, survey_end;
} Reading;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

static Status check_stop(Reading *r) {
    if (now() < r->next_check)
        return DONE;
    int stopped = r->video->check_stop(r->video->caller);
    r->next_check = now() + CHECK_STOP_SECONDS;
    return stopped ? STOPPED : DONE;
}

static void drop_held(Decoder *d) {
    while (d->held_count)
        ffmpeg.av_frame_unref(d->held[--d->held_count].frame);
}

static void close_codec(Decoder *d) {
    drop_held(d);
    if (d->context && d->process == getpid()) // a fork may have come in the middle of its work
        ffmpeg.avcodec_free_context(&d->context);
    d->context = NULL;
    d->running = 0;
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
        const AVOption *option = ffmpeg.av_opt_find(d->context, "skip_frame", NULL, 0, 0);
        status = failed || !option ? UNSUPPORTED : DONE;
        if (option) // setting it by name, for every other packet, would search hundreds of options
            d->skip_frame = (int *)((char *)d->context + option->offset);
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
    while (count > 0 && video->descriptor >= 0) {
        ssize_t got = pread(video->descriptor, out, (size_t)count, (off_t)offset);
        if (got == 0 || (got < 0 && errno != EINTR))
            break;
        if (got > 0)
            out += got, offset += got, count -= got;
    }
    return count && video->read(video->caller, offset, count, out) ? STOPPED : DONE;
}

// Reads packet `first`, and as many of those up to `last` as lie close behind it.
static Status read_block(Reading *r, int64_t first, int64_t last) {
    Decoder *d = r->decoder;
    const Video *video = r->video;
    if (!lies_in_file(video, first))
        return DAMAGED;
    int64_t start = at(video->offsets, first), size = at(video->sizes, first);
    for (int64_t packet = first + 1; packet <= last && packet < video->sizes.length; packet++) {
        if (!lies_in_file(video, packet))
            break;
        int64_t offset = at(video->offsets, packet) - start, end = offset + at(video->sizes, packet);
        if (offset < 0 || end > (r->survey ? SURVEYED_BYTES : BLOCK_BYTES))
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

// Returns the bytes of a packet, or NULL if they are not all in the block.
static const uint8_t *in_block(const Reading *r, int64_t packet) {
    const Decoder *d = r->decoder;
    if (!lies_in_file(r->video, packet))
        return NULL;
    int64_t offset = at(r->video->offsets, packet) - d->block_start;
    return offset >= 0 && offset + at(r->video->sizes, packet) <= d->block_size ? d->block + offset : NULL;
}

// Fills the decoder's packet. It carries its number as its timestamp, and so will its frame.
static Status load_packet(Reading *r, int64_t number, int64_t last_needed) {
    Decoder *d = r->decoder;
    Status status = in_block(r, number) ? DONE : read_block(r, number, last_needed);
    if (status != DONE)
        return status;
    int64_t size = at(r->video->sizes, number);
    ffmpeg.av_packet_unref(d->packet);
    if (ffmpeg.av_new_packet(d->packet, (int)size) < 0)
        return NO_MEMORY;
    memcpy(d->packet->data, in_block(r, number), (size_t)size);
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

static Status seek(Reading *r) {
    Decoder *d = r->decoder;
    const Video *video = r->video;
    int64_t start = r->run->start;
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
    d->av1 = (Av1Stream){0};
    r->survey_end = 0;
    d->keyframe = r->run->keyframe;
    d->unproven = d->keyframe > 0 && video->from_timestamps;
    d->next_packet = start;
    d->position = d->keyframe;
    d->last_out = d->current = d->position - 1;
    return DONE;
}

static int by_number(const void *one, const void *other) {
    int64_t a = ((const Wanted *)one)->number, b = ((const Wanted *)other)->number;
    return (a > b) - (a < b);
}

// A frame past the last wanted one counts too: the next call may ask for it.
static int is_wanted(const Reading *r, int64_t packet) {
    const Wanted frame = {.number = at(r->video->packet_frames, packet)};
    return frame.number >= r->wanted[r->count - 1].number ||
           bsearch(&frame, r->wanted, (size_t)r->count, sizeof frame, by_number);
}

// Returns the two bytes that start the first slice of an H.264 or HEVC packet, or 0.
static int slice_header(const Decoder *d, int hevc, int length_bytes) {
    const uint8_t *data = d->packet->data; // which is padded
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
        int kind = hevc ? data[place] >> 1 & 63 : data[place] & 31;
        if (hevc ? kind < 32 : kind >= 1 && kind <= 5)
            return data[place] << 8 | data[place + 1];
        place += length;
    }
    return 0;
}

// Returns whether the decoder may leave the packet out, should it call itself no reference. As in decode/pyav.py.
static int is_disposable(const Decoder *d) {
    const uint8_t *settings = d->setup.extradata;
    int size = d->setup.extradata_size;
    if (!strcmp(d->setup.codec, "h264"))
        return slice_header(d, 0, size > 4 && settings[0] == 1 ? (settings[4] & 3) + 1 : 0) >> 8 == 1;
    int layers = !strcmp(d->setup.codec, "hevc") && size > 21 && settings[0] == 1 ? settings[21] >> 3 & 7 : 1;
    return layers == 1 || (slice_header(d, 1, (settings[21] & 3) + 1) & 7) == layers;
}

// Finds which AV1 frames are needed, in as many of the run's coming packets as fit in memory.
static Status survey_av1(Reading *r, int64_t last_needed) {
    Decoder *d = r->decoder;
    int64_t first = d->next_packet, last = max(first, r->run->end), end = first;
    last = last - first < SURVEYED_PACKETS ? last : first + SURVEYED_PACKETS - 1;
    Status status = in_block(r, first) && in_block(r, last) ? DONE : read_block(r, first, last_needed);
    if (status != DONE)
        return status;
    for (; end <= last && in_block(r, end); end++)
        r->survey[end - first] = read_av1_headers(&d->av1, in_block(r, end), at(r->video->sizes, end));
    r->survey_start = first, r->survey_end = end;
    unsigned read_later = r->run->drains && end > r->run->end ? 0 : ALL_SLOTS;
    for (int64_t packet = end - 1; packet >= first; packet--) {
        int wanted = r->video->is_key[packet] || is_wanted(r, packet); // a keyframe proves that a seek was right
        read_later = mark_needed_av1_frames(r->survey + (packet - first), wanted, read_later);
    }
    return DONE;
}

// Fills the decoder's packet with what is needed of the next one, which may be nothing.
static Status load_next_packet(Reading *r) {
    Decoder *d = r->decoder;
    int64_t last_needed = r->run->end + (r->run->drains ? 0 : PACKETS_AHEAD);
    Status status = r->survey && d->next_packet >= r->survey_end ? survey_av1(r, last_needed) : DONE;
    if (status != DONE || (status = load_packet(r, d->next_packet, last_needed)) != DONE)
        return status;
    if (r->survey) {
        const Av1Packet *headers = r->survey + (d->next_packet - r->survey_start);
        d->packet->size = (int)drop_unneeded_av1_frames(headers, d->packet->data, d->packet->size);
    } else if (r->video->may_skip) {
        int skip = !is_wanted(r, d->next_packet) && is_disposable(d);
        *d->skip_frame = skip ? AV_DISCARD_NONREF : AV_DISCARD_DEFAULT;
    }
    d->next_packet++;
    return DONE;
}

// The frames just before an open GOP's keyframe are expected to fail after a seek.
static Status after_error(const Reading *r, int error) {
    const Decoder *d = r->decoder;
    int leading = d->keyframe && d->next_packet && at(r->video->packet_frames, d->next_packet - 1) < d->keyframe;
    int expected = leading && d->last_out < d->keyframe && !d->draining && error != -ENOMEM;
    return expected ? DONE : DAMAGED;
}

// Gives the decoder one more packet, or drains it if no more are needed.
static Status feed(Reading *r) {
    Decoder *d = r->decoder;
    if (d->draining)
        return DAMAGED;
    d->draining = (r->run->drains && d->next_packet > r->run->end) || d->next_packet >= r->video->sizes.length;
    Status status = check_stop(r);
    if (status == DONE && !d->draining)
        status = load_next_packet(r);
    if (status != DONE || (!d->draining && !d->packet->size))
        return status;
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
static Status receive(Reading *r) {
    Decoder *d = r->decoder;
    int64_t keyframe = d->keyframe;
    for (;;) {
        int error = ffmpeg.avcodec_receive_frame(d->context, d->frame);
        if (error == END_OF_FRAMES && d->draining) {
            d->last_out = INT64_MAX;
            return DONE;
        }
        if (error < 0) {
            Status status = error == AV_AGAIN ? feed(r) : after_error(r, error);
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
        Status status = receive(r);
        if (status != DONE)
            return status;
        d->current = d->last_out;
    }
    return d->current == wanted->number ? DONE : DAMAGED;
}

// A frame comes out before the later ones that it refers to, and their damage shows only when they do. So after the
// last wanted frame of a run, this decodes until those are out too, and holds them for the next call.
static Status check_references(Reading *r) {
    Decoder *d = r->decoder;
    int64_t newest = 0;
    for (int64_t packet = max(r->run->end - MOST_HELD, 0); packet <= r->run->end; packet++)
        newest = max(newest, at(r->video->packet_frames, packet));
    while (d->last_out < newest && d->held_count < MOST_HELD) {
        AVFrame *empty = d->held[d->held_count].frame;
        if (!empty && !(empty = d->held[d->held_count].frame = ffmpeg.av_frame_alloc()))
            return NO_MEMORY;
        Status status = receive(r);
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

static Status follow_plan(Reading *r, Plan plan) {
    Decoder *d = r->decoder;
    const Wanted *each = r->wanted, *end = r->wanted + r->count;
    for (r->run = plan.runs; r->run < plan.runs + plan.count; r->run++) {
        if (r->run->start < 0 || r->run->start > r->run->end || r->run->end >= r->video->sizes.length ||
            r->run->keyframe < 0)
            return DAMAGED;
        Status status = r->run == plan.runs && plan.resumes && d->running ? DONE : seek(r);
        for (; status == DONE && each < end && each->number <= r->run->last; each++) {
            if ((status = check_stop(r)) == DONE && (status = reach(r, each)) == DONE)
                status = write_frame(r, each);
            d->position = each->number + 1;
        }
        if (status != DONE || (status = check_references(r)) != DONE)
            return status;
        d->running &= !(r->survey && r->run->drains); // its slots may lack what later frames read
    }
    return DONE;
}

Status read_frames(Decoder *decoder, const Video *video, Plan plan, Output *outputs, int count, Report *report) {
    size_t rows = 1;
    for (int i = 0; i < count; i++)
        rows += (size_t)outputs[i].numbers.length;
    Reading r = {decoder, video, report, malloc(rows * sizeof(Wanted)), .next_check = now() + CHECK_STOP_SECONDS};
    if (!r.wanted)
        return NO_MEMORY;
    for (Output *output = outputs; plan.count && output < outputs + count; output++) {
        for (int64_t row = 0; row < output->numbers.length; row++) {
            int64_t number = at(output->numbers, row);
            if (number >= max(plan.runs[0].first, 0) && number <= plan.runs[plan.count - 1].last)
                r.wanted[r.count++] = (Wanted){number, output, row};
        }
    }
    qsort(r.wanted, (size_t)r.count, sizeof(Wanted), by_number);
    Av1Packet survey[SURVEYED_PACKETS];
    r.survey = video->from_timestamps && !strcmp(decoder->setup.codec, "libdav1d") ? survey : NULL;
    if (decoder->context && decoder->process != getpid())
        close_codec(decoder);
    Status status = r.count ? follow_plan(&r, plan) : DONE;
    if (decoder->frame)
        ffmpeg.av_frame_unref(decoder->frame);
    if (status != DONE)
        close_codec(decoder);
    for (int i = 0; i < count; i++)
        free_scaler(outputs[i].scaler);
    free(r.wanted);
    return status;
}

int frame_fields_are_right(void) {
    // An H.264 keyframe of 32×16 that lacks its second half, in full range, and with another number in each colour tag.
    static const uint8_t known[] = {0x00, 0x00, 0x01, 0x67, 0x42, 0xc0, 0x0a, 0xda, 0x2e, 0x9b, 0x82, 0x80, 0x83, 0xa0,
                                    0x00, 0x00, 0x03, 0x00, 0x20, 0x00, 0x00, 0x06, 0x41, 0xe2, 0x44, 0xd4, 0x00, 0x00,
                                    0x01, 0x68, 0xce, 0x0f, 0xc8, 0x00, 0x00, 0x01, 0x65, 0x88, 0x84, 0x3a, 0x27, 0x80};
    Decoder d = {.setup = {.codec = "h264", .options = "threads=1:log_level_offset=64"}};
    int right = open_codec(&d) == DONE && ffmpeg.av_new_packet(d.packet, sizeof known) >= 0;
    if (right) {
        memcpy(d.packet->data, known, sizeof known);
        d.packet->pts = 12345;
        right = ffmpeg.avcodec_send_packet(d.context, d.packet) >= 0 &&
                ffmpeg.avcodec_send_packet(d.context, NULL) >= 0 &&
                ffmpeg.avcodec_receive_frame(d.context, d.frame) >= 0;
    }
    const FrameOffsets offsets = ffmpeg.offsets;
    right = right && d.frame->width == 32 && d.frame->height == 16 && d.frame->pts == 12345 &&
            frame_field(d.frame, offsets.color_range) == 2 && frame_field(d.frame, offsets.colorspace) == 7 &&
            frame_field(d.frame, offsets.flags) == AV_FRAME_KEY &&
            frame_field(d.frame, offsets.decode_error_flags) == AV_FRAME_CONCEALED;
    close_decoder(&d);
    return right;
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
