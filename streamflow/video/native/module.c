// The Python module. It checks its arguments, and lets go of the GIL for all real work. _core.pyi describes it.

#include <Python.h>

#include "decoder.h"

enum { INDEX_ARRAYS = 5, SPARE_SCALERS = 8 };

#define AXIS(axis) &(axis).full, &(axis).start, &(axis).length, &(axis).scaled, &(axis).shown

static int refuse(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return 0;
}

static int to_geometry(PyObject *object, void *address) {
    Geometry *g = address;
    PyObject *curve;
    if (!PyArg_Parse(object, "((iiiii)(iiiii)pS)", AXIS(g->rows), AXIS(g->columns), &g->bilinear, &curve))
        return 0;
    g->curve = PyBytes_Size(curve) ? (const ToneCurve *)PyBytes_AsString(curve) : NULL;
    return !g->curve || PyBytes_Size(curve) == sizeof *g->curve || refuse("that is not a tone curve");
}

// Views bytes [..., H, W, C] as the image in their last three axes. The caller releases `buffer`, even on failure.
static int view_image(PyObject *object, int axes, int flags, Py_buffer *buffer, Image *image) {
    if (PyObject_GetBuffer(object, buffer, PyBUF_STRIDES | flags))
        return 0;
    if (buffer->ndim != axes || buffer->itemsize != 1)
        return refuse("frames must be bytes, with axes for height, width and channels");
    const Py_ssize_t *shape = buffer->shape + axes - 3, *strides = buffer->strides + axes - 3;
    if (shape[0] > INT_MAX || shape[1] > INT_MAX || shape[2] < 1 || shape[2] > 4)
        return refuse("frames must have 1 to 4 channels");
    *image = (Image){buffer->buf, {strides[0], strides[1], strides[2]}, (int)shape[0], (int)shape[1], (int)shape[2]};
    return 1;
}

static int check_result(const Geometry *geometry, const Image *out) {
    if (out->channels != 1 && out->channels != 3)
        return refuse("a converted frame has 1 or 3 channels");
    return geometry_is_sound(geometry, out) || refuse("the result does not lie within the frame");
}

static int view_column(PyObject *object, Py_buffer *buffer, Column *column) {
    if (PyObject_GetBuffer(object, buffer, PyBUF_ND))
        return 0;
    *column = (Column){buffer->buf, buffer->len / 8};
    return buffer->itemsize == 8 || refuse("numbers must be int64");
}

static void release(Py_buffer *buffers, Py_ssize_t count) {
    while (count--)
        PyBuffer_Release(buffers + count);
}

static PyObject *load(PyObject *module, PyObject *arguments) {
    PyObject *path;
    FrameOffsets at;
    if (!PyArg_ParseTuple(arguments, "O&(iiii)", PyUnicode_FSConverter, &path, &at.flags, &at.color_range,
                          &at.colorspace, &at.decode_error_flags))
        return NULL;
    const char *problem = load_ffmpeg(PyBytes_AsString(path), at);
    Py_DECREF(path);
    if (!problem && !(ffmpeg.loaded = frame_fields_are_right()))
        problem = "the native core misreads the frames of this FFmpeg";
    return Py_BuildValue("z", problem);
}

static PyObject *choose_kernels(PyObject *module, PyObject *portable) {
    const Kernels *fastest = portable == Py_True ? NULL : avx2_kernels();
    kernels = fastest ? fastest : &portable_kernels;
    return PyUnicode_FromString(kernels->name);
}

static PyObject *converts(PyObject *module, PyObject *arguments) {
    const char *format;
    Geometry geometry;
    int channels;
    if (!PyArg_ParseTuple(arguments, "sO&i", &format, to_geometry, &geometry, &channels))
        return NULL;
    return PyBool_FromLong(can_convert(format, &geometry, channels));
}

static int view_planes(PyObject *const planes[3], Py_buffer buffers[3], Frame *frame) {
    Layout layout = layout_of(frame->format);
    for (int i = 0; i < 3; i++) {
        if (PyObject_GetBuffer(planes[i], buffers + i, PyBUF_SIMPLE))
            return 0;
        int down = i ? layout.row_shift : 0, across = i ? layout.column_shift : 0;
        int64_t height = (frame->height + down) >> down, width = (frame->width + across) >> across;
        if (frame->strides[i] < 0 || frame->strides[i] > INT_MAX ||
            (height - 1) * frame->strides[i] + (width << layout.ten_bits) > buffers[i].len)
            return refuse("a plane is smaller than its frame");
        frame->planes[i] = buffers[i].buf;
    }
    return 1;
}

// A camera's frames come one to a call, and a scaler takes a quarter as long to make as to use. The GIL guards these.
typedef struct {
    Axis rows, columns;
    int bilinear, mapped, height, width, channels;
} ScalerKey;

static struct {
    ScalerKey key;
    Scaler *scaler;
} spare_scalers[SPARE_SCALERS];

static Scaler *take_scaler(const ScalerKey *key) {
    for (int i = 0; i < SPARE_SCALERS; i++) {
        Scaler *scaler = spare_scalers[i].scaler;
        if (scaler && !memcmp(&spare_scalers[i].key, key, sizeof *key)) {
            spare_scalers[i].scaler = NULL;
            return scaler;
        }
    }
    return NULL;
}

// The newest goes first, and the others move down as far as a gap, or else push the oldest out.
static void keep_scaler(const ScalerKey *key, Scaler *scaler) {
    size_t gap = 0;
    while (gap < SPARE_SCALERS - 1 && spare_scalers[gap].scaler)
        gap++;
    free_scaler(spare_scalers[gap].scaler);
    memmove(spare_scalers + 1, spare_scalers, gap * sizeof *spare_scalers);
    spare_scalers[0].key = *key, spare_scalers[0].scaler = scaler;
}

static PyObject *convert(PyObject *module, PyObject *arguments) {
    PyObject *planes[3], *out;
    Frame frame;
    Geometry geometry;
    if (!PyArg_ParseTuple(arguments, "s(OOO)(nnn)iiO&O", &frame.format, planes, planes + 1, planes + 2, frame.strides,
                          frame.strides + 1, frame.strides + 2, &frame.colorspace, &frame.color_range, to_geometry,
                          &geometry, &out))
        return NULL;
    frame.height = geometry.rows.full;
    frame.width = geometry.columns.full;
    Py_buffer buffers[4] = {0};
    Image image;
    if (view_image(out, 3, PyBUF_WRITABLE, buffers + 3, &image) && check_result(&geometry, &image) &&
        (can_convert(frame.format, &geometry, image.channels) || refuse("the kernels don't take such frames")) &&
        view_planes(planes, buffers, &frame)) {
        const ScalerKey key = {geometry.rows, geometry.columns, geometry.bilinear, !!geometry.curve,
                               image.height,  image.width,      image.channels};
        Scaler *scaler = take_scaler(&key);
        PyThreadState *thread = PyEval_SaveThread();
        int failed = convert_frame(&scaler, &frame, &geometry, &image);
        PyEval_RestoreThread(thread);
        keep_scaler(&key, scaler);
        if (failed)
            PyErr_NoMemory();
    }
    release(buffers, 4);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int is_packed(const Image *image) {
    return (image->width == 1 || image->strides[1] == image->channels) &&
           (image->channels == 1 || image->strides[2] == 1);
}

static PyObject *resize(PyObject *module, PyObject *arguments) {
    PyObject *frames, *results;
    int bilinear;
    if (!PyArg_ParseTuple(arguments, "OOp", &frames, &results, &bilinear))
        return NULL;
    Py_buffer buffers[2] = {0};
    Image in, out;
    if (view_image(frames, 4, 0, buffers, &in) && view_image(results, 4, PyBUF_WRITABLE, buffers + 1, &out)) {
        Geometry geometry = {
            {in.height, 0, in.height, out.height, 0}, {in.width, 0, in.width, out.width, 0}, bilinear, NULL};
        Py_ssize_t count = buffers[0].shape[0];
        if (count != buffers[1].shape[0] || in.channels != out.channels || !is_packed(&in) || !is_packed(&out) ||
            !geometry_is_sound(&geometry, &out)) {
            refuse("frames and results must agree in number and channels, and have their pixels side by side");
        } else {
            Scaler *scaler = NULL;
            int failed = 0;
            PyThreadState *thread = PyEval_SaveThread();
            for (Py_ssize_t i = 0; i < count && !failed; i++) {
                in.data = (uint8_t *)buffers[0].buf + i * buffers[0].strides[0];
                out.data = (uint8_t *)buffers[1].buf + i * buffers[1].strides[0];
                failed = resize_image(&scaler, &in, &geometry, &out);
            }
            free_scaler(scaler);
            PyEval_RestoreThread(thread);
            if (failed)
                PyErr_NoMemory();
        }
    }
    release(buffers, 2);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

typedef struct {
    PyObject base;
    PyObject *arguments; // own the text and bytes that the setup points to
    Decoder decoder;
    pid_t busy; // the process in which a call is under way
} DecoderObject;

static PyObject *new_decoder(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    DecoderSetup setup;
    PyObject *extradata;
    if (!PyArg_ParseTuple(arguments, "sSIs", &setup.codec, &extradata, &setup.tag, &setup.options))
        return NULL;
    if (!ffmpeg.loaded || PyBytes_Size(extradata) > INT_MAX / 2) {
        refuse("FFmpeg is not loaded, or the extradata is too large");
        return NULL;
    }
    setup.extradata = (const uint8_t *)PyBytes_AsString(extradata);
    setup.extradata_size = (int)PyBytes_Size(extradata);
    DecoderObject *self = (DecoderObject *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->arguments = Py_NewRef(arguments);
        self->decoder.setup = setup;
    }
    return (PyObject *)self;
}

static int claim(DecoderObject *self) {
    if (self->busy == getpid())
        return refuse("the decoder is in use");
    if (self->busy) // forked in the middle of another thread's call, so nothing of it can be trusted
        self->decoder = (Decoder){.setup = self->decoder.setup};
    self->busy = getpid();
    return 1;
}

static void free_decoder(PyObject *object) {
    DecoderObject *self = (DecoderObject *)object;
    PyTypeObject *type = Py_TYPE(object);
    if (!self->busy) {
        PyThreadState *thread = PyEval_SaveThread(); // FFmpeg's threads take the GIL when they log through PyAV
        close_decoder(&self->decoder);
        PyEval_RestoreThread(thread);
    }
    Py_DECREF(self->arguments);
    PyObject_Free(object);
    Py_DECREF(type);
}

// The way back into Python, from a call that runs without the GIL.
typedef struct {
    PyThreadState *thread;
    PyObject *read, *check_stop;
} Caller;

static int call_read(void *address, int64_t offset, int64_t count, uint8_t *out) {
    Caller *caller = address;
    PyEval_RestoreThread(caller->thread);
    PyObject *data = PyObject_CallFunction(caller->read, "LL", (long long)offset, (long long)count);
    Py_buffer buffer = {0};
    int sound = data && !PyObject_GetBuffer(data, &buffer, PyBUF_SIMPLE) &&
                (buffer.len == count || refuse("read() gave another number of bytes than it was asked for"));
    if (sound)
        memcpy(out, buffer.buf, (size_t)count);
    PyBuffer_Release(&buffer);
    Py_XDECREF(data);
    caller->thread = PyEval_SaveThread();
    return sound ? 0 : -1;
}

static int call_check_stop(void *address) {
    Caller *caller = address;
    PyEval_RestoreThread(caller->thread);
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(caller->check_stop);
    int stopped = !result;
    Py_XDECREF(result);
    caller->thread = PyEval_SaveThread();
    return stopped ? -1 : 0;
}

static int view_index(PyObject *const arrays[INDEX_ARRAYS], Py_buffer *buffers, Video *v) {
    Column *columns[] = {&v->offsets, &v->sizes, &v->packet_frames, &v->frame_packets};
    int i = 0;
    for (; i < INDEX_ARRAYS - 1; i++)
        if (!view_column(arrays[i], buffers + i, columns[i]))
            return 0;
    if (PyObject_GetBuffer(arrays[i], buffers + i, PyBUF_SIMPLE))
        return 0;
    v->is_key = buffers[i].buf;
    int64_t packets = v->sizes.length;
    int agree = v->offsets.length == packets && v->packet_frames.length == packets && buffers[i].len == packets;
    return agree || refuse("the arrays of the index differ in length");
}

static int view_output(PyObject *triple, Py_buffer buffers[2], Output *output) {
    PyObject *numbers, *rows;
    if (!PyArg_Parse(triple, "(OO&O)", &numbers, to_geometry, &output->geometry, &rows) ||
        !view_column(numbers, buffers, &output->numbers) ||
        !view_image(rows, 4, PyBUF_WRITABLE, buffers + 1, &output->first_row))
        return 0;
    output->row_stride = buffers[1].strides[0];
    if (buffers[1].shape[0] != output->numbers.length)
        return refuse("there must be a row for each frame number");
    return check_result(&output->geometry, &output->first_row);
}

static PyObject *read_into(PyObject *object, PyObject *arguments) {
    DecoderObject *self = (DecoderObject *)object;
    Caller caller;
    Video v = {.read = call_read, .check_stop = call_check_stop, .caller = &caller};
    PyObject *a[INDEX_ARRAYS], *run_list, *triples;
    long long size;
    int resumes;
    if (!PyArg_ParseTuple(arguments, "(OOOOOppppL)iOO!pO!O", a, a + 1, a + 2, a + 3, a + 4, &v.from_timestamps,
                          &v.may_skip, &v.stateless, &v.needs_first_packet, &size, &v.descriptor, &caller.read,
                          &PyList_Type, &run_list, &resumes, &PyList_Type, &triples, &caller.check_stop))
        return NULL;
    v.size = size;
    Py_ssize_t count = PyList_Size(triples), buffer_count = INDEX_ARRAYS + 2 * count;
    Py_buffer *buffers = PyMem_Calloc((size_t)buffer_count, sizeof *buffers);
    Output *outputs = PyMem_Calloc((size_t)count + 1, sizeof *outputs);
    Py_ssize_t run_count = PyList_Size(run_list);
    Run *runs = PyMem_Calloc((size_t)run_count + 1, sizeof *runs);
    int sound = (buffers && outputs && runs) || PyErr_NoMemory();
    for (Run *run = runs; sound && run < runs + run_count; run++)
        sound = PyArg_Parse(PyList_GetItem(run_list, run - runs), "(LLLLLp)", &run->keyframe, &run->start, &run->end,
                            &run->first, &run->last, &run->drains);
    sound = sound && view_index(a, buffers, &v);
    for (Py_ssize_t i = 0; sound && i < count; i++)
        sound = view_output(PyList_GetItem(triples, i), buffers + INDEX_ARRAYS + 2 * i, outputs + i);
    Report report = {0};
    Status status = STOPPED;
    if (sound && claim(self)) {
        caller.thread = PyEval_SaveThread();
        status = read_frames(&self->decoder, &v, (Plan){runs, run_count, resumes}, outputs, (int)count, &report);
        PyEval_RestoreThread(caller.thread);
        self->busy = 0;
    }
    release(buffers, buffers ? buffer_count : 0);
    PyMem_Free(buffers);
    PyMem_Free(outputs);
    PyMem_Free(runs);
    if (status == STOPPED || status == NO_MEMORY)
        return status == STOPPED ? NULL : PyErr_NoMemory();
    const Decoder *d = &self->decoder;
    return Py_BuildValue("i(LLi)Ldd", (int)status, (long long)d->position, (long long)d->next_packet, d->draining,
                         (long long)report.decoded, report.read_seconds, report.convert_seconds);
}

static PyObject *forget_file(PyObject *object, PyObject *unused) {
    DecoderObject *self = (DecoderObject *)object;
    if (!claim(self))
        return NULL;
    leave_file(&self->decoder);
    self->busy = 0;
    Py_RETURN_NONE;
}

static PyMethodDef decoder_methods[] = {
    {"read_into", read_into, METH_VARARGS, NULL},
    {"leave_file", forget_file, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot decoder_slots[] = {
    {Py_tp_new, (void *)new_decoder},
    {Py_tp_dealloc, (void *)free_decoder},
    {Py_tp_methods, decoder_methods},
    {0},
};

static PyType_Spec decoder_spec = {
    "streamflow.video.native._core.Decoder", sizeof(DecoderObject), 0, Py_TPFLAGS_DEFAULT, decoder_slots,
};

static PyMethodDef functions[] = {
    {"load", load, METH_VARARGS, NULL},         {"choose_kernels", choose_kernels, METH_O, NULL},
    {"converts", converts, METH_VARARGS, NULL}, {"convert", convert, METH_VARARGS, NULL},
    {"resize", resize, METH_VARARGS, NULL},     {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition), *type = module ? PyType_FromSpec(&decoder_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Decoder", type) || PyModule_AddIntMacro(module, DONE) ||
        PyModule_AddIntMacro(module, DAMAGED))
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
