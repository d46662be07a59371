// The steps that every eager op takes, on any backend. What each exported function does is said by
// its `@shortcut` namesake in engine/. Only the usual case is here, and it works on the same
// objects as the Python, which does every other case.
#include "engine_objects.h"
#include "engine_memory.h"
#include "engine_launches.h"
#include "engine_ops.h"
#include "engine_replays.h"

#define SHORTCUT(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static PyMethodDef shortcut_methods[] = {
    SHORTCUT(view), SHORTCUT(allocate), SHORTCUT(rerun), SHORTCUT(play), SHORTCUT(replay_or_call),
    {NULL, NULL, 0, NULL},
};

// The functions above do not exist for Python until they know the engine's objects.
static PyObject *shortcuts(PyObject *module, PyObject *objects) {
    PyObject *result = connect_engine(objects) < 0 ? NULL : PyModule_New("tensorlab.shortcuts");
    if (result && PyModule_AddFunctions(result, shortcut_methods) < 0) Py_CLEAR(result);
    return result;
}
