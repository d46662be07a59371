// Running a kernel and counting it: the usual case of `Runtime.submit`.

enum { MAX_OPERANDS = 24, MAX_SCALARS = 8 };

// The fields of a Launch, which is made only if Python is to see it.
typedef struct {
    PyObject *kernel, *scalars;
    Py_ssize_t count;
    PyObject *const *buffers;
    const i64 *offsets;
} Launching;

static PyObject *new_launch(const Launching *l) {
    PyObject *buffers = tuple_from(l->buffers, l->count, 0);
    PyObject *offsets = buffers ? PyTuple_New(l->count) : NULL;
    for (Py_ssize_t i = 0; offsets && i < l->count; i++) {
        PyObject *offset = PyLong_FromLongLong(l->offsets[i]);
        if (offset) PyTuple_SetItem(offsets, i, offset);
        else Py_CLEAR(offsets);
    }
    PyObject *launch = offsets ? NEW(Launch) : NULL;
    if (launch) {
        SET(Launch, launch, kernel, l->kernel);
        SET(Launch, launch, buffers, buffers);
        SET(Launch, launch, offsets, offsets);
        SET(Launch, launch, scalars, l->scalars);
    }
    Py_XDECREF(buffers);
    Py_XDECREF(offsets);
    return launch;
}

// What `run` of module.c does, without the Launch.
static PyObject *run_here(PyObject *prepared, const Launching *l) {
    union {
        Bound bound;
        char room[sizeof(Bound) + 8 * (MAX_SCALARS + MAX_OPERANDS)];
    } record;
    const char *width = widths_of(prepared, l->count);
    PyObject *scalars = width ? PySequence_Tuple(l->scalars) : NULL;
    if (!scalars) return NULL;
    char **data = begin_bound(&record.bound, prepared, scalars);
    Py_DECREF(scalars);
    for (Py_ssize_t i = 0; i < l->count; i++) {
        PyObject *buffer = l->buffers[i];
        data[i] = NULL;
        if (buffer == Py_None) continue;
        if (!PyObject_TypeCheck(buffer, CLASS(Buffer)) ||
            !PyObject_TypeCheck(GET(Buffer, buffer, block), CLASS(HostBlock)))
            return PyErr_Format(PyExc_TypeError, "expected a buffer of host memory");
        data[i] = PyLong_AsVoidPtr(GET(HostBlock, GET(Buffer, buffer, block), address));
        data[i] += l->offsets[i] * width[i];
    }
    return PyErr_Occurred() ? NULL : run_one(prepared, &record.bound);
}

static PyObject *run_kernel(const Launching *l) {
    PyObject *function = GET(Kernel, l->kernel, run);
    if (PyCFunction_Check(function) && PyCFunction_GetFunction(function) == run &&
        l->count <= MAX_OPERANDS && (size_t)PyObject_Size(l->scalars) <= MAX_SCALARS)
        return run_here(PyCFunction_GetSelf(function), l);
    PyObject *launch = PyErr_Occurred() ? NULL : new_launch(l);
    PyObject *result = launch ? PyObject_CallFunctionObjArgs(function, launch, NULL) : NULL;
    Py_XDECREF(launch);
    return result;
}

// Count a run of `kernel` that gave `result`. One that reports a bad index has run too.
static int count_run(PyObject *runtime, PyObject *kernel, PyObject *result) {
    PyObject *type = NULL, *error, *traceback;
    if (result) Py_DECREF(result);
    else PyErr_Fetch(&type, &error, &traceback);
    const i64 launches = PyLong_AsLongLong(GET(Kernel, kernel, launches));
    const i64 gemms = PyLong_AsLongLong(GET(Kernel, kernel, vendor_gemms));
    const int failed = add_to_counter(runtime, names.kernel_launches, launches) < 0 ||
                       add_to_counter(runtime, names.vendor_gemm_launches, gemms) < 0;
    if (type) PyErr_Restore(type, error, traceback);
    return type || failed ? -1 : 0;
}

// `Runtime.submit`. `plain` is what `is_plain` gave.
static int submit_to(PyObject *runtime, int plain, const Launching *l) {
    if (plain && PyObject_TypeCheck(l->kernel, CLASS(Kernel)) &&
        !PyObject_IsTrue(GET(Kernel, l->kernel, collective_bytes)))
        return count_run(runtime, l->kernel, run_kernel(l));
    PyObject *launch = new_launch(l);
    if (!launch) return -1;
    PyObject *result = PyObject_CallMethodObjArgs(runtime, names.submit, launch, NULL);
    Py_DECREF(launch);
    Py_XDECREF(result);
    return result ? 0 : -1;
}
