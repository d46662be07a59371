// How the shortcuts reach the engine's Python objects.
//
// Unless it says otherwise, a function in these files that returns an int gives -1 with an
// exception set.
#include <structmember.h>

// The engine's objects, and the slots of its classes, that `connect_engine` looks up by name.
#define OBJECTS(X) \
    X(Tensor) X(Layout) X(Buffer) X(Lease) X(Pool) X(Runtime) X(Kernel) X(Launch) X(HostBlock) \
    X(dtype) X(state) X(attached)
#define SLOTS(X) \
    X(Tensor, _buffer) X(Tensor, _layout) X(Tensor, _offset) X(Tensor, _tracked) \
    X(Tensor, _source) X(Tensor, _grad) X(Tensor, _hooks) X(Tensor, _base) X(Tensor, _views) \
    X(Layout, nbytes) X(HostBlock, address) \
    X(Pool, limit) X(Pool, returned) X(Pool, _free) \
    X(Buffer, runtime) X(Buffer, backend) X(Buffer, block) X(Buffer, nbytes) X(Buffer, capacity) \
    X(Buffer, version) X(Buffer, deferred) X(Buffer, shared) X(Buffer, saved) X(Buffer, aliases) \
    X(Buffer, lease) X(Buffer, __del__) \
    X(Lease, block) X(Lease, capacity) X(Lease, end) X(Lease, nbytes) X(Lease, origin) \
    X(Runtime, backend) X(Runtime, pool) X(Runtime, counts) X(Runtime, issued) \
    X(Runtime, plans) X(Runtime, replays) X(Runtime, failure) \
    X(Kernel, run) X(Kernel, scratch) X(Kernel, launches) X(Kernel, vendor_gemms) \
    X(Kernel, collective_bytes) \
    X(Launch, kernel) X(Launch, buffers) X(Launch, offsets) X(Launch, scalars)
// Other attributes, and the counters.
#define NAMES(X) \
    X(__dict__) X(interceptor) X(capture) X(recorded) X(find_origin) X(traced) X(autocast) \
    X(grad_enabled) X(observers) X(work) X(version) X(_cached) X(allocate) \
    X(submit) X(buffer_allocations) X(live_buffers) X(live_bytes) X(peak_bytes) \
    X(kernel_launches) X(vendor_gemm_launches)

#define OBJECT_FIELD(name) PyObject *name;
#define SLOT_FIELD(type, name) Py_ssize_t type##_##name;
static struct { OBJECTS(OBJECT_FIELD) } engine;
static struct { NAMES(OBJECT_FIELD) } names;
static struct { SLOTS(SLOT_FIELD) } slots;
static PyObject *zero;

#define CLASS(type) ((PyTypeObject *)engine.type)
#define NEW(type) PyType_GenericAlloc(CLASS(type), 0)
#define GET(type, object, name) (*(PyObject **)((char *)(object) + slots.type##_##name))
#define SET(type, object, name, value) store(&GET(type, object, name), value)

static void store(PyObject **slot, PyObject *value) {
    PyObject *old = *slot;
    *slot = Py_NewRef(value);
    Py_XDECREF(old);
}

static Py_ssize_t offset_of(PyTypeObject *type, const char *name) {
    const PyMemberDef *member = PyType_GetSlot(type, Py_tp_members);
    for (; member && member->name; member++)
        if (member->type == T_OBJECT_EX && !strcmp(member->name, name)) return member->offset;
    PyErr_Format(PyExc_ImportError, "%R has no slot %s; build the kernels again", type, name);
    return -1;
}

static int connect_engine(PyObject *objects) {
#define FIND_OBJECT(name) \
    if (!(engine.name = PyMapping_GetItemString(objects, #name))) return -1;
#define FIND_SLOT(type, name) \
    if ((slots.type##_##name = offset_of(CLASS(type), #name)) < 0) return -1;
#define INTERN(name) \
    if (!(names.name = PyUnicode_InternFromString(#name))) return -1;
    OBJECTS(FIND_OBJECT) SLOTS(FIND_SLOT) NAMES(INTERN)
    return (zero = PyLong_FromLong(0)) ? 0 : -1;
}

static int has_arguments(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return given == wanted;
}

// Whether the attribute is true.
static int has(PyObject *object, PyObject *name) {
    PyObject *value = PyObject_GetAttr(object, name);
    const int result = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return result;
}

static int add_to_attribute(PyObject *object, PyObject *name, i64 amount) {
    if (!amount) return 0;
    PyObject *old = PyObject_GetAttr(object, name);
    PyObject *sum = old ? PyLong_FromLongLong(PyLong_AsLongLong(old) + amount) : NULL;
    const int result = sum ? PyObject_SetAttr(object, name, sum) : -1;
    Py_XDECREF(old);
    Py_XDECREF(sum);
    return result;
}

static i64 counter(PyObject *runtime, PyObject *name) {
    return PyLong_AsLongLong(PyDict_GetItemWithError(GET(Runtime, runtime, counts), name));
}

static int add_to_counter(PyObject *runtime, PyObject *name, i64 amount) {
    if (!amount) return 0;
    PyObject *sum = PyLong_FromLongLong(counter(runtime, name) + amount);
    const int result = sum ? PyDict_SetItem(GET(Runtime, runtime, counts), name, sum) : -1;
    Py_XDECREF(sum);
    return result;
}

// Whether `runtime` works as its class defines, with nobody to be told of what it does.
static int is_plain(PyObject *runtime) {
    if (!Py_IS_TYPE(runtime, CLASS(Runtime)) || GET(Runtime, runtime, failure) != Py_None) return 0;
    const int is_watched = has(engine.attached, names.observers);
    return is_watched < 0 ? -1 : !is_watched;
}

// A tuple of `items`, after `skip` places that the caller fills.
static PyObject *tuple_from(PyObject *const *items, Py_ssize_t count, Py_ssize_t skip) {
    PyObject *tuple = PyTuple_New(skip + count);
    for (Py_ssize_t i = 0; tuple && i < count; i++)
        PyTuple_SetItem(tuple, skip + i, Py_NewRef(items[i]));
    return tuple;
}

static i64 integer_at(PyObject *tuple, Py_ssize_t position) {
    return PyLong_AsLongLong(PyTuple_GetItem(tuple, position));
}
