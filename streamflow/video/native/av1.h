// Which frames of an AV1 stream the wanted ones depend on.
//
// A decoder keeps eight slots. Each frame's header names those that it reads and those that it fills, and nothing else
// passes from one frame to the next. So a frame can be left out if it isn't wanted, and no frame that is decoded reads
// what it fills. A packet holds one shown frame, and any number of hidden ones before it.
#pragma once

#include <stdint.h>

enum { ALL_SLOTS = 0xff, MOST_FRAMES_IN_A_PACKET = 16 };

// What the headers so far have told. All zero at first.
typedef struct {
    int known;   // the sequence header is one that is understood
    int tracked; // so is every header since the last keyframe
    int order_hint_bits, screen_tools, integer_motion;
} Av1Stream;

typedef struct {
    int count; // of its frames, or 0 if it must be decoded whole
    uint8_t reads[MOST_FRAMES_IN_A_PACKET], fills[MOST_FRAMES_IN_A_PACKET];
    unsigned shown, needed; // a bit for each frame
} Av1Packet;

// Reads the headers of the stream's next packet.
Av1Packet read_av1_headers(Av1Stream *stream, const uint8_t *data, int64_t size);

// Marks the frames that are needed, given the slots that later packets read. Returns the same for the packet before.
unsigned mark_needed_av1_frames(Av1Packet *packet, int wanted, unsigned read_later);

// Takes the frames that aren't needed out of the packet's bytes, and returns how many bytes are left.
int64_t drop_unneeded_av1_frames(const Av1Packet *packet, uint8_t *data, int64_t size);
