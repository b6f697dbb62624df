// The little of FFmpeg that the decoder needs. It is looked up in the copy that PyAV has loaded, so there is no second
// FFmpeg in the process, and no header to install.
#pragma once

#include <errno.h>
#include <stdint.h>

enum {
    AV_AGAIN = -EAGAIN,
    AV_DISCARD_DEFAULT = 0,
    AV_DISCARD_NONREF = 8,
    AV_PACKET_KEY = 1,
    AV_FRAME_CORRUPT = 1,
    AV_FRAME_KEY = 2,
    AV_FRAME_CONCEALED = 4, // among the decoding errors
};

// These leading fields are the same in every major version that `load_ffmpeg` accepts.
typedef struct {
    const char *name, *long_name;
    int type, id;
} AVCodec;

typedef struct {
    int codec_type, codec_id;
    uint32_t codec_tag;
    uint8_t *extradata;
    int extradata_size;
} AVCodecParameters;

typedef struct {
    void *buffer;
    int64_t pts, dts;
    uint8_t *data;
    int size, stream_index, flags;
} AVPacket;

typedef struct {
    uint8_t *data[8];
    int linesize[8];
    uint8_t **extended_data;
    int width, height, nb_samples, format, pict_type, sample_aspect_ratio[2];
    int64_t pts;
} AVFrame;

typedef struct {
    const char *name, *help;
    int offset;
} AVOption;

typedef struct AVCodecContext AVCodecContext;

// Where the deeper fields of an AVFrame lie, in bytes. They move between major versions.
typedef struct {
    int flags, color_range, colorspace, decode_error_flags;
} FrameOffsets;

#define FFMPEG_FUNCTIONS(F)                                                                                            \
    F(const AVCodec *, avcodec_find_decoder_by_name, (const char *))                                                   \
    F(AVCodecContext *, avcodec_alloc_context3, (const AVCodec *))                                                     \
    F(void, avcodec_free_context, (AVCodecContext **))                                                                 \
    F(AVCodecParameters *, avcodec_parameters_alloc, (void))                                                           \
    F(void, avcodec_parameters_free, (AVCodecParameters **))                                                           \
    F(int, avcodec_parameters_to_context, (AVCodecContext *, const AVCodecParameters *))                               \
    F(int, avcodec_open2, (AVCodecContext *, const AVCodec *, void *))                                                 \
    F(int, avcodec_send_packet, (AVCodecContext *, const AVPacket *))                                                  \
    F(int, avcodec_receive_frame, (AVCodecContext *, AVFrame *))                                                       \
    F(void, avcodec_flush_buffers, (AVCodecContext *))                                                                 \
    F(AVPacket *, av_packet_alloc, (void))                                                                             \
    F(void, av_packet_free, (AVPacket **))                                                                             \
    F(int, av_new_packet, (AVPacket *, int))                                                                           \
    F(void, av_packet_unref, (AVPacket *))                                                                             \
    F(AVFrame *, av_frame_alloc, (void))                                                                               \
    F(void, av_frame_free, (AVFrame **))                                                                               \
    F(void, av_frame_unref, (AVFrame *))                                                                               \
    F(const char *, av_get_pix_fmt_name, (int))                                                                        \
    F(const AVOption *, av_opt_find, (void *, const char *, const char *, int, int))                                   \
    F(int, av_set_options_string, (void *, const char *, const char *, const char *))

typedef struct {
#define DECLARE(result, name, arguments) result(*name) arguments;
    FFMPEG_FUNCTIONS(DECLARE)
#undef DECLARE
    FrameOffsets offsets;
    int loaded;
} FFmpeg;

extern FFmpeg ffmpeg;

// Finds FFmpeg through one of PyAV's extension modules. Returns NULL, or why that failed.
const char *load_ffmpeg(const char *module_path, FrameOffsets offsets);

static inline int frame_field(const AVFrame *frame, int offset) { return *(const int *)((const char *)frame + offset); }
