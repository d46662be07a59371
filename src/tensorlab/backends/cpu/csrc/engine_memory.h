// New buffers and tensors: the usual case of `Runtime.allocate`, in which a block is cached.

// What has changed hands. It is added to the counters once, and in a loop most of it cancels.
typedef struct {
    i64 buffers, bytes, cached;
} Changes;

static void note_lease(Changes *changes, PyObject *lease, int sign) {
    changes->buffers += sign;
    changes->bytes += sign * PyLong_AsLongLong(GET(Lease, lease, nbytes));
    changes->cached -= sign * PyLong_AsLongLong(GET(Lease, lease, capacity));
}

// `Pool.take_back`. Gives 0 if it has stopped at a release that an observer has to hear of.
static int take_back(PyObject *returned, PyObject *cache, Changes *changes) {
    int result = 1;
    while (result > 0 && PySequence_Size(returned) > 0) {
        PyObject *entry = PySequence_GetItem(returned, 0);
        if (!entry) return -1;
        PyObject *lease = PyTuple_GetItem(entry, 0);
        PyObject *leases = PyDict_GetItemWithError(cache, GET(Lease, lease, capacity));
        if (!leases || PyTuple_GetItem(entry, 1) != Py_None) {
            result = 0;
        } else if (PyList_Append(leases, lease) < 0 || PySequence_DelItem(returned, 0) < 0) {
            result = -1;
        } else {
            note_lease(changes, lease, -1);
            SET(Lease, lease, origin, Py_None);
        }
        Py_DECREF(entry);
    }
    return result;
}

// `Pool.take`, for `buffer`. Gives 0 if no block of its size is cached.
static int take(PyObject *cache, PyObject *buffer, Changes *changes) {
    PyObject *leases = PyDict_GetItemWithError(cache, GET(Buffer, buffer, capacity));
    const Py_ssize_t length = leases ? PyList_Size(leases) : 0;
    if (length <= 0) return 0;
    PyObject *lease = PyList_GetItem(leases, length - 1);
    SET(Buffer, buffer, lease, lease);
    if (PyList_SetSlice(leases, length - 1, length, NULL) < 0) return -1;
    SET(Buffer, buffer, block, GET(Lease, lease, block));
    SET(Buffer, buffer, __del__, GET(Lease, lease, end));
    SET(Lease, lease, nbytes, GET(Buffer, buffer, nbytes));
    note_lease(changes, lease, 1);
    return 1;
}

// Give `buffer` a cached block, and count it. Gives 0 if that is not enough. No Python code runs
// here, so neither Ctrl-C nor another thread can split it. It needs no lock either: a thread that
// holds the lock stops only where Ctrl-C could strike, and there the pool is in order.
static int lend(PyObject *runtime, PyObject *buffer) {
    PyObject *pool = GET(Runtime, runtime, pool);
    if (!Py_IS_TYPE(pool, CLASS(Pool)) || GET(Pool, pool, limit) != Py_None) return 0;
    Changes changes = {0};
    int lent = take_back(GET(Pool, pool, returned), GET(Pool, pool, _free), &changes);
    if (lent > 0) lent = take(GET(Pool, pool, _free), buffer, &changes);
    if (lent < 0 || add_to_attribute(pool, names._cached, changes.cached) < 0 ||
        add_to_counter(runtime, names.buffer_allocations, lent) < 0 ||
        add_to_counter(runtime, names.live_buffers, changes.buffers) < 0 ||
        add_to_counter(runtime, names.live_bytes, changes.bytes) < 0)
        return -1;
    if (changes.bytes <= 0) return lent;
    const i64 rise = counter(runtime, names.live_bytes) - counter(runtime, names.peak_bytes);
    return rise > 0 && add_to_counter(runtime, names.peak_bytes, rise) < 0 ? -1 : lent;
}

// `memory.size_class`.
static i64 size_class(i64 nbytes) {
    if (nbytes <= 64) return 64;
    const i64 step = nbytes < 1024 ? 64 : (i64)1 << (60 - __builtin_clzll(nbytes));
    return (nbytes + step - 1) & -step;
}

// `Runtime.allocate`, for a runtime that `is_plain`.
static PyObject *new_buffer(PyObject *runtime, PyObject *nbytes) {
    int is_huge;
    const i64 size = PyLong_AsLongLongAndOverflow(nbytes, &is_huge);
    if (size < 0 || size > (i64)1 << 62) {
        if (PyErr_Occurred()) return NULL;
        return PyObject_CallMethodObjArgs(runtime, names.allocate, nbytes, NULL);
    }
    PyObject *capacity = PyLong_FromLongLong(size_class(size));
    PyObject *buffer = capacity ? NEW(Buffer) : NULL;
    if (buffer) SET(Buffer, buffer, capacity, capacity);
    Py_XDECREF(capacity);
    if (!buffer) return NULL;
    SET(Buffer, buffer, runtime, runtime);
    SET(Buffer, buffer, backend, GET(Runtime, runtime, backend));
    SET(Buffer, buffer, nbytes, nbytes);
    SET(Buffer, buffer, version, zero);
    SET(Buffer, buffer, deferred, Py_None);
    SET(Buffer, buffer, shared, Py_None);
    SET(Buffer, buffer, saved, Py_None);
    SET(Buffer, buffer, aliases, Py_None);
    const int lent = lend(runtime, buffer);
    if (lent > 0) return buffer;
    Py_DECREF(buffer);
    return lent < 0 ? NULL : PyObject_CallMethodObjArgs(runtime, names.allocate, nbytes, NULL);
}

// `Runtime.allocate`. `plain` is what `is_plain` gave.
static PyObject *allocate_on(PyObject *runtime, int plain, PyObject *nbytes) {
    if (plain) return new_buffer(runtime, nbytes);
    return PyObject_CallMethodObjArgs(runtime, names.allocate, nbytes, NULL);
}

static PyObject *allocate(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    const int plain = has_arguments(given, 2) ? is_plain(args[0]) : -1;
    return plain < 0 ? NULL : allocate_on(args[0], plain, args[1]);
}

static PyObject *new_tensor(PyObject *buffer, PyObject *layout, PyObject *offset) {
    PyObject *x = NEW(Tensor);
    if (!x) return NULL;
    SET(Tensor, x, _buffer, buffer);
    SET(Tensor, x, _layout, layout);
    SET(Tensor, x, _offset, offset);
    SET(Tensor, x, _tracked, Py_False);
    SET(Tensor, x, _source, Py_None);
    SET(Tensor, x, _grad, Py_None);
    SET(Tensor, x, _hooks, Py_None);
    SET(Tensor, x, _base, Py_None);
    SET(Tensor, x, _views, Py_None);
    return x;
}

static PyObject *view(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    return has_arguments(given, 3) ? new_tensor(args[0], args[1], args[2]) : NULL;
}
