#include "ffmpeg.h"

#include <dlfcn.h>
#include <stddef.h>

FFmpeg ffmpeg;

const char *load_ffmpeg(const char *module_path, FrameOffsets offsets) {
    // A symbol that is looked up through a module's handle resolves into the libraries that it was linked with.
    void *module = dlopen(module_path, RTLD_NOW | RTLD_NOLOAD);
    if (!module)
        return "PyAV's FFmpeg was not found in this process";
#define LOOK_UP(result, name, arguments)                                                                               \
    if (!(*(void **)&ffmpeg.name = dlsym(module, #name)))                                                              \
        return "PyAV's FFmpeg has no " #name;
    FFMPEG_FUNCTIONS(LOOK_UP)
    ffmpeg.offsets = offsets;
    ffmpeg.loaded = 1;
    return NULL;
}
