// The fields are those of sections 5.3, 5.5 and 5.9 of the AV1 specification, and the comments name the skipped ones.

#include "av1.h"

#include <string.h>

enum { SEQUENCE_HEADER = 1, DELIMITER, FRAME_HEADER, TILE_GROUP, METADATA, FRAME, REPEATED_HEADER, PADDING = 15 };
enum { KEY_FRAME, INTER_FRAME, INTRA_ONLY_FRAME, SWITCH_FRAME };
enum { EACH_FRAME_SAYS = 2, REFERENCES = 7, SLOTS = 8 };

typedef struct {
    const uint8_t *data;
    int64_t size, place; // in bytes, and in bits
} Bits;

// Past the end it gives zeros, and `overran` tells.
static int take(Bits *bits, int count) {
    int value = 0;
    for (; count; count--, bits->place++) {
        int byte = bits->place / 8 < bits->size ? bits->data[bits->place / 8] : 0;
        value = value << 1 | (byte >> (7 - bits->place % 8) & 1);
    }
    return value;
}

static void skip(Bits *bits, int count) { bits->place += count; }

static int overran(const Bits *bits) { return bits->place > 8 * bits->size; }

// An "open bitstream unit": one header, or a part of a frame.
typedef struct {
    int type;
    Bits payload;
    int64_t length; // with its own header, or 0 if it is malformed or of a spatial layer
} Obu;

static Obu obu_at(const uint8_t *data, int64_t size) {
    int extended = data[0] >> 2 & 1, sized = data[0] >> 1 & 1;
    int64_t place = 1 + extended, length = sized ? 0 : size - place;
    if (data[0] & 0x80 || place > size || (extended && data[1] & 0x18))
        return (Obu){0};
    for (int shift = 0, more = sized; more; shift += 7) {
        if (place == size || shift > 49)
            return (Obu){0};
        length |= (int64_t)(data[place] & 0x7f) << shift;
        more = data[place++] & 0x80;
    }
    return length > size - place ? (Obu){0} : (Obu){data[0] >> 3 & 15, {data + place, length, 0}, place + length};
}

// Returns whether it is understood. Still pictures, decoder models, operating points and frame IDs are not.
static int read_sequence_header(Av1Stream *stream, Bits *bits) {
    skip(bits, 3); // seq_profile
    if (take(bits, 2))
        return 0;
    if (take(bits, 1)) {
        skip(bits, 64); // timing_info
        if (take(bits, 1)) {
            int zeros = 0;
            while (zeros < 32 && !take(bits, 1))
                zeros++;
            skip(bits, zeros); // num_ticks_per_picture_minus_1
            if (zeros == 32)
                return 0;
        }
        if (take(bits, 1))
            return 0;
    }
    int has_display_delay = take(bits, 1);
    if (take(bits, 5 + 12))
        return 0;
    skip(bits, take(bits, 5) > 7); // seq_tier
    if (has_display_delay && take(bits, 1))
        skip(bits, 4);
    int width_bits = take(bits, 4) + 1, height_bits = take(bits, 4) + 1;
    skip(bits, width_bits + height_bits);
    if (take(bits, 1))
        return 0;
    skip(bits, 7); // use_128x128_superblock to enable_dual_filter
    int has_order_hint = take(bits, 1);
    skip(bits, 2 * has_order_hint); // enable_jnt_comp, enable_ref_frame_mvs
    stream->screen_tools = take(bits, 1) ? EACH_FRAME_SAYS : take(bits, 1);
    stream->integer_motion = !stream->screen_tools || take(bits, 1) ? EACH_FRAME_SAYS : take(bits, 1);
    stream->order_hint_bits = has_order_hint ? take(bits, 3) + 1 : 0;
    return !overran(bits);
}

// Adds a frame to the packet. Returns whether its header is understood.
static int read_frame_header(Av1Stream *stream, Bits *bits, Av1Packet *packet) {
    if (!stream->known || packet->count == MOST_FRAMES_IN_A_PACKET)
        return 0;
    int frame = packet->count++;
    if (take(bits, 1)) { // show_existing_frame
        packet->reads[frame] = (uint8_t)(1 << take(bits, 3));
        packet->shown |= 1u << frame;
        return !overran(bits);
    }
    int type = take(bits, 2), shown = take(bits, 1);
    packet->shown |= (unsigned)shown << frame;
    if (type == KEY_FRAME) { // a hidden one fills every slot later, when it is shown
        packet->fills[frame] = ALL_SLOTS;
        return stream->tracked = shown;
    }
    skip(bits, !shown); // showable_frame
    int resilient = type == SWITCH_FRAME || take(bits, 1);
    skip(bits, 1); // disable_cdf_update
    int screen_tools = stream->screen_tools == EACH_FRAME_SAYS ? take(bits, 1) : stream->screen_tools;
    skip(bits, screen_tools && stream->integer_motion == EACH_FRAME_SAYS);
    skip(bits, (type != SWITCH_FRAME) + stream->order_hint_bits); // frame_size_override_flag, order_hint
    skip(bits, type == INTRA_ONLY_FRAME || resilient ? 0 : 3);    // primary_ref_frame, which is one of the references
    packet->fills[frame] = (uint8_t)(type == SWITCH_FRAME ? ALL_SLOTS : take(bits, SLOTS));
    if (type != INTRA_ONLY_FRAME) {
        skip(bits, resilient * SLOTS * stream->order_hint_bits); // ref_order_hint
        if (stream->order_hint_bits && take(bits, 1))
            packet->reads[frame] = ALL_SLOTS; // the decoder chooses the references, by looking at every slot
        else
            for (int i = 0; i < REFERENCES; i++)
                packet->reads[frame] |= (uint8_t)(1 << take(bits, 3));
    }
    return !overran(bits);
}

Av1Packet read_av1_headers(Av1Stream *stream, const uint8_t *data, int64_t size) {
    Av1Packet packet = {0};
    int understood = 1, whole = 0;
    for (Obu obu; understood && size; data += obu.length, size -= obu.length) {
        obu = obu_at(data, size);
        whole |= obu.type == SEQUENCE_HEADER;
        if (obu.type == SEQUENCE_HEADER)
            understood = stream->known = read_sequence_header(stream, &obu.payload);
        else if (obu.type == FRAME || obu.type == FRAME_HEADER)
            understood = read_frame_header(stream, &obu.payload, &packet);
        else if (obu.type == TILE_GROUP || obu.type == REPEATED_HEADER)
            understood = packet.count > 0;
        else
            understood = obu.type == DELIMITER || obu.type == METADATA || obu.type == PADDING;
    }
    if (size) // the rest may hold another sequence header
        stream->known = 0;
    stream->tracked &= understood;
    if (!stream->tracked)
        packet.count = 0;
    packet.needed = whole ? ~0u : 0;
    return packet;
}

unsigned mark_needed_av1_frames(Av1Packet *packet, int wanted, unsigned read_later) {
    if (!packet->count)
        return ALL_SLOTS;
    for (int frame = packet->count - 1; frame >= 0; frame--) {
        if ((wanted && packet->shown >> frame & 1) || packet->fills[frame] & read_later)
            packet->needed |= 1u << frame;
        if (packet->needed >> frame & 1)
            read_later = (read_later & ~(unsigned)packet->fills[frame]) | packet->reads[frame];
    }
    return read_later;
}

int64_t drop_unneeded_av1_frames(const Av1Packet *packet, uint8_t *data, int64_t size) {
    unsigned all = (1u << packet->count) - 1;
    if ((packet->needed & all) == all)
        return size;
    int64_t kept = 0;
    for (int64_t place = 0, frame = -1; packet->needed && place < size;) {
        Obu obu = obu_at(data + place, size - place);
        frame += obu.type == FRAME || obu.type == FRAME_HEADER;
        if (frame < 0 || packet->needed >> frame & 1) {
            memmove(data + kept, data + place, (size_t)obu.length);
            kept += obu.length;
        }
        place += obu.length;
    }
    return kept;
}
