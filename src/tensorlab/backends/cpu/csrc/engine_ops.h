// One call of an `Op` whose plan is cached: the usual case of `Op.run`.

enum { OUTPUTS, PLANNED_KERNEL };  // the fields of dispatch.Plan

// An op's call. It holds a reference to each object here but the runtime, which its buffers hold.
typedef struct {
    Py_ssize_t count;
    PyObject *runtime, *plan;
    PyObject *buffers[MAX_OPERANDS], *layouts[MAX_OPERANDS];
    i64 offsets[MAX_OPERANDS];
} Operands;

static void begin(Operands *operands) {
    operands->count = 0;
    operands->runtime = operands->plan = NULL;
}

static void append(Operands *operands, PyObject *buffer, PyObject *layout, PyObject *offset) {
    operands->buffers[operands->count] = Py_NewRef(buffer);
    operands->layouts[operands->count] = Py_NewRef(layout);
    operands->offsets[operands->count++] = PyLong_AsLongLong(offset);
}

// Drop the references. Gives `result`, or None if there is neither that nor an exception.
static PyObject *finish(Operands *operands, PyObject *result) {
    for (Py_ssize_t i = 0; i < operands->count; i++) {
        Py_DECREF(operands->buffers[i]);
        Py_DECREF(operands->layouts[i]);
    }
    Py_XDECREF(operands->plan);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

// The next five give 0 if they cannot go on, whether or not an exception is set.

// Add a tensor or None. Tensors must be on one runtime, with no writes waiting on the host.
static int add_operand(Operands *operands, PyObject *x) {
    if (operands->count == MAX_OPERANDS) return 0;
    if (x == Py_None) return append(operands, x, x, zero), 1;
    PyObject *buffer = PyObject_TypeCheck(x, CLASS(Tensor)) ? GET(Tensor, x, _buffer) : NULL;
    if (!buffer || !PyObject_TypeCheck(buffer, CLASS(Buffer))) return 0;
    if (!operands->runtime) operands->runtime = GET(Buffer, buffer, runtime);
    if (GET(Buffer, buffer, runtime) != operands->runtime) return 0;
    if (GET(Buffer, buffer, deferred) != Py_None) return 0;
    return append(operands, buffer, GET(Tensor, x, _layout), GET(Tensor, x, _offset)), 1;
}

static int add_operands(Operands *operands, PyObject *tensors) {
    PyObject *items = PySequence_Tuple(tensors);
    int added = items != NULL;
    for (Py_ssize_t i = 0, count = added ? PyTuple_Size(items) : 0; added && i < count; i++)
        added = add_operand(operands, PyTuple_GetItem(items, i));
    Py_XDECREF(items);
    return added;
}

// Find the plan, if it has a kernel and nothing is to come between the op and its launch.
static int find_plan(Operands *operands, PyObject *key) {
    PyObject *runtime = operands->runtime;
    if (!runtime || is_plain(runtime) <= 0 || has(engine.state, names.interceptor)) return 0;
    PyObject *plan = PyDict_GetItemWithError(GET(Runtime, runtime, plans), key);
    if (!plan || PyTuple_GetItem(plan, PLANNED_KERNEL) == Py_None) return 0;
    if (operands->count + PyTuple_Size(PyTuple_GetItem(plan, OUTPUTS)) >= MAX_OPERANDS) return 0;
    operands->plan = Py_NewRef(plan);
    return PyObject_SetAttr(GET(Runtime, runtime, issued), names.work, Py_True) == 0;
}

static int add_memory(Operands *operands, PyObject *nbytes, PyObject *layout) {
    PyObject *buffer = new_buffer(operands->runtime, nbytes);
    if (buffer) append(operands, buffer, layout, zero);
    Py_XDECREF(buffer);
    return buffer != NULL;
}

static int add_outputs(Operands *operands) {
    PyObject *layouts = PyTuple_GetItem(operands->plan, OUTPUTS);
    for (Py_ssize_t i = 0, count = PyTuple_Size(layouts); i < count; i++) {
        PyObject *layout = PyTuple_GetItem(layouts, i);
        if (layout == Py_None) append(operands, layout, layout, zero);
        else if (!add_memory(operands, GET(Layout, layout, nbytes), layout)) return 0;
    }
    return 1;
}

static int launch_plan(Operands *operands, PyObject *scalars) {
    PyObject *kernel = PyTuple_GetItem(operands->plan, PLANNED_KERNEL);
    PyObject *scratch = GET(Kernel, kernel, scratch);
    if (PyObject_IsTrue(scratch) && !add_memory(operands, scratch, Py_None)) return -1;
    const Launching l = {kernel, scalars, operands->count, operands->buffers, operands->offsets};
    return submit_to(operands->runtime, 1, &l);
}

// Tensors over the operands from `first` on.
static PyObject *new_results(const Operands *operands, Py_ssize_t first) {
    PyObject *results = PyTuple_New(operands->count - first);
    for (Py_ssize_t i = first; results && i < operands->count; i++) {
        PyObject *buffer = operands->buffers[i], *layout = operands->layouts[i];
        PyObject *x = buffer == Py_None ? Py_NewRef(buffer) : new_tensor(buffer, layout, zero);
        if (x) PyTuple_SetItem(results, i - first, x);
        else Py_CLEAR(results);
    }
    return results;
}

static int raise_versions(const Operands *operands, Py_ssize_t first) {
    for (Py_ssize_t i = first; i < operands->count; i++) {
        PyObject *buffer = operands->buffers[i];
        if (buffer != Py_None && add_to_attribute(buffer, names.version, 1) < 0) return -1;
    }
    return 0;
}

static PyObject *rerun(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 5)) return NULL;
    PyObject *op = args[0], *inputs = args[1], *attrs = args[2], *scalars = args[3], *out = args[4];
    Operands operands;
    begin(&operands);
    if (!add_operands(&operands, inputs)) return finish(&operands, NULL);
    const Py_ssize_t reads = operands.count;
    if (out != Py_None && !add_operands(&operands, out)) return finish(&operands, NULL);

    PyObject *key = tuple_from(operands.layouts, operands.count, 3), *results = NULL;
    if (!key) return finish(&operands, NULL);
    PyTuple_SetItem(key, 0, Py_NewRef(op));
    PyTuple_SetItem(key, 1, Py_NewRef(attrs));
    PyTuple_SetItem(key, 2, PyLong_FromSsize_t(reads));  // a small integer, which cannot fail
    if (find_plan(&operands, key)) {
        if (out == Py_None) results = add_outputs(&operands) ? new_results(&operands, reads) : NULL;
        else results = raise_versions(&operands, reads) < 0 ? NULL : PySequence_Tuple(out);
    }
    Py_DECREF(key);
    if (results && launch_plan(&operands, scalars) < 0) Py_CLEAR(results);
    return finish(&operands, results);
}
