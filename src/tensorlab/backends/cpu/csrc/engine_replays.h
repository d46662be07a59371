// Finds the recording of a call, and plays it. engine/replays.py makes the recordings.

// Playing.

// The fields of Memory, Run, Place and Recording, in engine/recordings.py.
enum { MEMORY_SLOT, MEMORY_BYTES, MEMORY_FIELDS };
enum { RUN_KERNEL, RUN_SLOTS, RUN_OFFSETS, RUN_SCALARS };
enum { PLACE_SLOT, PLACE_LAYOUT, PLACE_OFFSET };
enum { REPLAY_SLOTS, REPLAY_WRITTEN, REPLAY_STEPS, REPLAY_PLACES, REPLAY_FINISH };

// The buffers of a call, with a reference to each. An offset in a recording counts from `starts`.
typedef struct {
    PyObject *runtime, **buffers;
    const i64 *starts;
    int plain;  // what `is_plain` gave
} Slots;

static int play_memory(const Slots *s, PyObject *step) {
    PyObject *nbytes = PyTuple_GetItem(step, MEMORY_BYTES);
    PyObject *buffer =
        nbytes == Py_None ? Py_NewRef(Py_None) : allocate_on(s->runtime, s->plain, nbytes);
    if (!buffer) return -1;
    store(&s->buffers[integer_at(step, MEMORY_SLOT)], buffer);
    Py_DECREF(buffer);
    return 0;
}

static int play_run(const Slots *s, PyObject *step) {
    PyObject *slots = PyTuple_GetItem(step, RUN_SLOTS);
    PyObject *shifts = PyTuple_GetItem(step, RUN_OFFSETS);
    const Py_ssize_t count = PyTuple_Size(slots);
    PyObject *buffers[count + 1];
    i64 offsets[count + 1];
    for (Py_ssize_t i = 0; i < count; i++) {
        const i64 slot = integer_at(slots, i);
        buffers[i] = slot < 0 ? Py_None : s->buffers[slot];
        offsets[i] = slot < 0 ? 0 : s->starts[slot] + integer_at(shifts, i);
    }
    PyObject *kernel = PyTuple_GetItem(step, RUN_KERNEL);
    const Launching l = {kernel, PyTuple_GetItem(step, RUN_SCALARS), count, buffers, offsets};
    return submit_to(s->runtime, s->plain, &l);
}

// Do the writes, allocations, launches and releases of a recording.
static int play_steps(const Slots *s, PyObject *replay) {
    if (PyObject_SetAttr(GET(Runtime, s->runtime, issued), names.work, Py_True) < 0) return -1;
    PyObject *written = PyTuple_GetItem(replay, REPLAY_WRITTEN);
    for (Py_ssize_t i = 0, count = PyTuple_Size(written); i < count; i++)
        if (add_to_attribute(s->buffers[integer_at(written, i)], names.version, 1) < 0) return -1;
    PyObject *steps = PyTuple_GetItem(replay, REPLAY_STEPS);
    for (Py_ssize_t i = 0, count = PyTuple_Size(steps); i < count; i++) {
        PyObject *step = PyTuple_GetItem(steps, i);
        if ((PyTuple_Size(step) == MEMORY_FIELDS ? play_memory : play_run)(s, step) < 0) return -1;
    }
    return 0;
}

// A result or a saved value: None, an operand itself, or a new tensor in a slot.
static PyObject *tensor_at(const Slots *s, PyObject *place, PyObject *const *operands) {
    if (place == Py_None) return Py_NewRef(place);
    if (PyLong_CheckExact(place)) return Py_NewRef(operands[PyLong_AsSsize_t(place)]);
    const i64 slot = integer_at(place, PLACE_SLOT);
    PyObject *offset = PyLong_FromLongLong(s->starts[slot] + integer_at(place, PLACE_OFFSET));
    if (!offset) return NULL;
    PyObject *x = new_tensor(s->buffers[slot], PyTuple_GetItem(place, PLACE_LAYOUT), offset);
    Py_DECREF(offset);
    return x;
}

static PyObject *result_of(const Slots *s, PyObject *replay, PyObject *const *operands) {
    PyObject *places = PyTuple_GetItem(replay, REPLAY_PLACES);
    PyObject *finish = PyTuple_GetItem(replay, REPLAY_FINISH);
    if (finish == Py_None) return tensor_at(s, PyTuple_GetItem(places, 0), operands);
    const Py_ssize_t count = PyTuple_Size(places);
    PyObject *tensors = PyTuple_New(count);
    for (Py_ssize_t i = 0; tensors && i < count; i++) {
        PyObject *x = tensor_at(s, PyTuple_GetItem(places, i), operands);
        if (x) PyTuple_SetItem(tensors, i, x);
        else Py_CLEAR(tensors);
    }
    PyObject *result = tensors ? PyObject_CallFunctionObjArgs(finish, tensors, NULL) : NULL;
    Py_XDECREF(tensors);
    return result;
}

// Play `replay` on `count` tensors or whole buffers.
static PyObject *play_on(PyObject *replay, PyObject *const *operands, Py_ssize_t count, int plain) {
    const i64 total = integer_at(replay, REPLAY_SLOTS);
    PyObject *buffers[total];
    i64 starts[total];
    for (i64 i = 0; i < total; i++) {
        PyObject *x = i < count ? operands[i] : NULL;
        const int is_tensor = x && PyObject_TypeCheck(x, CLASS(Tensor));
        buffers[i] = Py_XNewRef(is_tensor ? GET(Tensor, x, _buffer) : x);
        starts[i] = is_tensor ? PyLong_AsLongLong(GET(Tensor, x, _offset)) : 0;
    }
    const Slots s = {GET(Buffer, buffers[0], runtime), buffers, starts, plain};
    PyObject *result = play_steps(&s, replay) < 0 ? NULL : result_of(&s, replay, operands);
    for (i64 i = 0; i < total; i++) Py_XDECREF(buffers[i]);
    return result;
}

static PyObject *play(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    const Py_ssize_t count = has_arguments(given, 2) ? PyTuple_Size(args[1]) : -1;
    if (count < 0) return NULL;
    PyObject *operands[count + 1];
    for (Py_ssize_t i = 0; i < count; i++) operands[i] = PyTuple_GetItem(args[1], i);
    const int plain = is_plain(GET(Buffer, operands[0], runtime));
    return plain < 0 ? NULL : play_on(args[0], operands, count, plain);
}

// Finding.

enum { MAX_KEY = 96, MAX_TENSORS = 16 };

// What an op may ask about a tensor, besides its layout.
enum {
    IS_TRACKED = 1, IS_COMPUTED = 2, FILLS_BUFFER = 4, HAS_ALIASES = 8,
    SHARES_BUFFER = 16, IS_REPEATED = 32,  // with, or of, an earlier operand
};

// All that decides what a call does, with a reference to each item and operand.
typedef struct {
    Py_ssize_t length, count;
    PyObject *runtime, *items[MAX_KEY], *operands[MAX_TENSORS];
} CallKey;

// The functions that add to a key give 0 if the call cannot be replayed, and may set an exception.

static int add_item(CallKey *key, PyObject *item) {
    if (key->length == MAX_KEY) return 0;
    key->items[key->length++] = Py_NewRef(item);
    return 1;
}

static int add_integer(CallKey *key, i64 value) {
    PyObject *item = PyLong_FromLongLong(value);
    const int added = item && add_item(key, item);
    Py_XDECREF(item);
    return added;
}

static int has_plain_memory(PyObject *x) {
    PyObject *buffer = GET(Tensor, x, _buffer);  // a stand-in for a tensor has empty slots
    return buffer && GET(Tensor, x, _tracked) && Py_IS_TYPE(buffer, CLASS(Buffer)) &&
           GET(Buffer, buffer, deferred) == Py_None && GET(Buffer, buffer, shared) == Py_None &&
           PyLong_CheckExact(GET(Tensor, x, _offset));
}

static int add_tensor(CallKey *key, PyObject *x) {
    if (key->count == MAX_TENSORS || !has_plain_memory(x)) return 0;
    PyObject *buffer = GET(Tensor, x, _buffer), *layout = GET(Tensor, x, _layout);
    PyObject *source = GET(Tensor, x, _source);
    if (!key->count) key->runtime = GET(Buffer, buffer, runtime);
    if (GET(Buffer, buffer, runtime) != key->runtime) return 0;
    if (source != Py_None && !PyTuple_Size(source)) return 0;  // a stale view

    const i64 offset = PyLong_AsLongLong(GET(Tensor, x, _offset));
    const i64 nbytes = PyLong_AsLongLong(GET(Layout, layout, nbytes));
    const int fills = !offset && nbytes == PyLong_AsLongLong(GET(Buffer, buffer, nbytes));
    int facts = IS_TRACKED * (GET(Tensor, x, _tracked) == Py_True) +
                IS_COMPUTED * (source != Py_None) + FILLS_BUFFER * fills +
                HAS_ALIASES * PyObject_IsTrue(GET(Buffer, buffer, aliases));
    Py_ssize_t earlier = 0;
    while (earlier < key->count && key->operands[earlier] != x) earlier++;
    if (earlier < key->count) {
        facts |= IS_REPEATED;
    } else {
        for (earlier = 0; earlier < key->count; earlier++)
            if (GET(Tensor, key->operands[earlier], _buffer) == buffer) break;
        facts |= SHARES_BUFFER * (earlier < key->count);
    }
    key->operands[key->count++] = Py_NewRef(x);
    if (!add_item(key, layout) || !add_integer(key, facts)) return 0;
    if (!(facts & (IS_REPEATED | SHARES_BUFFER))) return 1;
    const i64 start = PyLong_AsLongLong(GET(Tensor, key->operands[earlier], _offset));
    return add_integer(key, earlier) && add_integer(key, offset - start);
}

// A value follows its type, since 1, 1.0 and True are equal.
static int add_value(CallKey *key, PyObject *value) {
    if (value == Py_None) return add_item(key, value);
    if (PyObject_TypeCheck(value, CLASS(Tensor))) return add_tensor(key, value);
    if (!add_item(key, (PyObject *)Py_TYPE(value))) return 0;
    if (PyFloat_CheckExact(value)) {
        const double number = PyFloat_AsDouble(value);
        const int is_negative_zero = number == 0 && __builtin_signbit(number);
        return number == number && add_item(key, is_negative_zero ? Py_None : value);
    }
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
        const int is_list = PyList_CheckExact(value);
        const Py_ssize_t length = PyObject_Size(value);
        int added = add_integer(key, length);
        for (Py_ssize_t i = 0; added && i < length; i++)
            added = add_value(key, (is_list ? PyList_GetItem : PyTuple_GetItem)(value, i));
        return added;
    }
    return (PyLong_CheckExact(value) || PyBool_Check(value) || PyUnicode_CheckExact(value) ||
            Py_IS_TYPE(value, CLASS(Layout)) || PyObject_TypeCheck(value, CLASS(dtype))) &&
           add_item(key, value);
}

// Add the modes that ops heed. In any other, every step has to be seen.
static int add_modes(CallKey *key) {
    PyObject *set = PyObject_GetAttr(engine.state, names.__dict__);  // those this thread has set
    if (!set) return 0;
    PyObject *const watchers[] = {names.interceptor, names.capture, names.recorded,
                                  names.find_origin, names.traced};
    int added = 1;
    for (size_t i = 0; added && i < sizeof watchers / sizeof *watchers; i++) {
        PyObject *mode = PyDict_GetItemWithError(set, watchers[i]);
        added = !mode || mode == Py_None || mode == Py_False;
    }
    PyObject *autocast = PyDict_GetItemWithError(set, names.autocast);
    PyObject *grad_enabled = PyDict_GetItemWithError(set, names.grad_enabled);
    added = added && add_item(key, autocast ? autocast : Py_None) &&
            add_item(key, grad_enabled ? grad_enabled : Py_True);
    Py_DECREF(set);
    return added;
}

static int add_call(CallKey *key, PyObject *function, PyObject *args, PyObject *named) {
    int added = add_item(key, function) && add_modes(key);
    for (Py_ssize_t i = 0, count = PyTuple_Size(args); added && i < count; i++)
        added = add_value(key, PyTuple_GetItem(args, i));
    PyObject *name, *value;
    for (Py_ssize_t at = 0; added && named && PyDict_Next(named, &at, &name, &value);)
        added = add_item(key, name) && add_value(key, value);
    return added && key->count && is_plain(key->runtime) > 0;
}

static PyObject *replay_or_call(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 4)) return NULL;
    PyObject *unrecorded = args[0], *function = args[1];
    PyObject *named = args[3] == Py_None ? NULL : args[3];
    PyObject *call = NULL, *result = NULL;
    CallKey key;
    key.length = key.count = 0;
    if (add_call(&key, function, args[2], named)) call = tuple_from(key.items, key.length, 0);
    PyObject *replay = NULL;
    if (call) replay = PyDict_GetItemWithError(GET(Runtime, key.runtime, replays), call);
    if (replay && replay != Py_None) {
        Py_INCREF(replay);
        result = play_on(replay, key.operands, key.count, 1);
        Py_DECREF(replay);
    } else if (call && !replay && !PyErr_Occurred()) {
        PyObject *operands = tuple_from(key.operands, key.count, 0);
        if (operands)
            result = PyObject_CallFunctionObjArgs(unrecorded, call, operands, function, args[2],
                                                  args[3], NULL);
        Py_XDECREF(operands);
    } else if (!PyErr_Occurred()) {
        result = PyObject_Call(function, args[2], named);
    }
    Py_XDECREF(call);
    while (key.length) Py_DECREF(key.items[--key.length]);
    while (key.count) Py_DECREF(key.operands[--key.count]);
    return result;
}
