// The Python module: finds the kernels that this processor can run, and runs launches.
// It keeps to the stable ABI, so one build serves every Python from 3.11 on.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "instructions.h"
#include "lookups.h"
#include "platform.h"
#include "runtime.h"
#include "team.h"

// A launch with its buffers resolved. The addresses of its operands follow its scalars.
typedef struct {
    Kernel *kernel;
    const void *plan;
    i64 threads, scalar_count;
    double scalars[];
} Bound;

// The fields of native.Prepared.
enum { KERNEL, THREADS, PLAN, WIDTHS, BAD_INDEX, IS_BRIEF, FIELD_COUNT };

static PyObject *buffers_name, *offsets_name, *scalars_name, *block_name, *address_name;

// The instructions that plans may ask for beyond a set's own.
enum { BFLOAT16_DOT = 1, MATRIX_UNIT = 2, BYTE_DOT = 4 };

static int add_set(PyObject *sets, const char *name, const KernelSet *set, int extras) {
    PyObject *kernels = PyDict_New();
    if (!kernels) return -1;
    for (const KernelEntry *entry = set->kernels; entry->name; entry++) {
        PyObject *address = PyLong_FromVoidPtr((void *)entry->run);
        int failed = !address || PyDict_SetItemString(kernels, entry->name, address) < 0;
        Py_XDECREF(address);
        if (failed) return Py_DECREF(kernels), -1;
    }
    PyObject *item = Py_BuildValue("siiiNNNN", name, set->lanes, set->tile_rows, set->tile_cols,
                                   PyBool_FromLong(extras & BFLOAT16_DOT), kernels,
                                   PyBool_FromLong(extras & MATRIX_UNIT),
                                   PyBool_FromLong(extras & BYTE_DOT));
    int result = item ? PyList_Append(sets, item) : -1;
    Py_XDECREF(item);
    return result;
}

static PyObject *kernel_sets(PyObject *module, PyObject *unused) {
    PyObject *sets = PyList_New(0);
    if (!sets) return NULL;
    int failed = 0;
#if defined(__x86_64__)
    const Level level = processor_level();
    const KernelSet *wide = &avx512_kernels;
    if (level >= HAS_MATRIX_UNIT) failed = add_set(sets, "amx", wide, BFLOAT16_DOT | MATRIX_UNIT);
    if (level >= HAS_AVX512_BF16)
        failed = failed || add_set(sets, "avx512-bf16", wide, BFLOAT16_DOT);
    if (level >= HAS_AVX512) failed = failed || add_set(sets, "avx512", wide, 0);
    if (level >= HAS_AVX2) failed = failed || add_set(sets, "avx2", &avx2_kernels, 0);
#elif defined(__aarch64__)
    const Level level = processor_level();
    const KernelSet *neon = &neon_kernels;
    if (level >= HAS_BFLOAT16_DOT)
        failed = add_set(sets, "neon-bf16", neon, BYTE_DOT | BFLOAT16_DOT);
    if (level >= HAS_BYTE_DOT) failed = failed || add_set(sets, "neon-dot", neon, BYTE_DOT);
    failed = failed || add_set(sets, "neon", neon, 0);
#endif
    if (failed || add_set(sets, "baseline", &baseline_kernels, 0)) Py_CLEAR(sets);
    return sets;
}

static PyObject *tuple_of(PyObject *launch, PyObject *name) {
    PyObject *value = PyObject_GetAttr(launch, name);
    PyObject *result = value ? PySequence_Tuple(value) : NULL;
    Py_XDECREF(value);
    return result;
}

static char *address_of(PyObject *buffer) {
    PyObject *block = PyObject_GetAttr(buffer, block_name);
    PyObject *address = block ? PyObject_GetAttr(block, address_name) : NULL;
    char *result = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    Py_XDECREF(block);
    return result;
}

// The bytes of an element of each of `count` operands.
static const char *widths_of(PyObject *prepared, Py_ssize_t count) {
    PyObject *widths = PyTuple_GetItem(prepared, WIDTHS);
    if (count == PyBytes_Size(widths)) return PyBytes_AsString(widths);
    PyErr_SetString(PyExc_ValueError, "the launch does not have its kernel's operands");
    return NULL;
}

// Fill `bound` but for the addresses of the operands, and give their place. It may set an error.
static char **begin_bound(Bound *bound, PyObject *prepared, PyObject *scalars) {
    bound->kernel = (Kernel *)PyLong_AsVoidPtr(PyTuple_GetItem(prepared, KERNEL));
    bound->threads = PyLong_AsLong(PyTuple_GetItem(prepared, THREADS));
    bound->plan = PyBytes_AsString(PyTuple_GetItem(prepared, PLAN));
    bound->scalar_count = PyTuple_Size(scalars);
    for (Py_ssize_t i = 0; i < bound->scalar_count && !PyErr_Occurred(); i++)
        bound->scalars[i] = PyFloat_AsDouble(PyTuple_GetItem(scalars, i));
    return (char **)(bound->scalars + bound->scalar_count);
}

static PyObject *bound_from(PyObject *prepared, PyObject *buffers, PyObject *offsets,
                            PyObject *scalars) {
    const Py_ssize_t count = PyTuple_Size(buffers), words = PyTuple_Size(scalars) + count;
    const char *width = widths_of(prepared, count);
    if (!width || !widths_of(prepared, PyTuple_Size(offsets))) return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, sizeof(Bound) + 8 * words);
    if (!result) return NULL;
    char **data = begin_bound((Bound *)PyBytes_AsString(result), prepared, scalars);
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *buffer = PyTuple_GetItem(buffers, i);
        data[i] = buffer == Py_None ? NULL : address_of(buffer);
        if (data[i]) data[i] += PyLong_AsSsize_t(PyTuple_GetItem(offsets, i)) * width[i];
    }
    if (PyErr_Occurred()) Py_CLEAR(result);
    return result;
}

static int is_prepared(PyObject *value) {
    if (PyTuple_Check(value) && PyTuple_Size(value) == FIELD_COUNT) return 1;
    return PyErr_SetString(PyExc_TypeError, "expected a prepared kernel"), 0;
}

static PyObject *bind_launch(PyObject *prepared, PyObject *launch) {
    PyObject *buffers = tuple_of(launch, buffers_name);
    PyObject *offsets = buffers ? tuple_of(launch, offsets_name) : NULL;
    PyObject *scalars = offsets ? tuple_of(launch, scalars_name) : NULL;
    PyObject *result = scalars ? bound_from(prepared, buffers, offsets, scalars) : NULL;
    Py_XDECREF(buffers);
    Py_XDECREF(offsets);
    Py_XDECREF(scalars);
    return result;
}

static PyObject *bind(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a prepared kernel and a launch");
    return is_prepared(args[0]) ? bind_launch(args[0], args[1]) : NULL;
}

// Needs no GIL: the record that holds `bound` is immutable, and the caller holds it.
static int execute(const Bound *bound, i64 *bad_index) {
    Call call = {bound->plan, (char *const *)(bound->scalars + bound->scalar_count), bound->scalars,
                 (int)bound->threads, 0};
    const i64 start = survey.is_on ? nanoseconds() : 0;
    int failed = bound->kernel(&call);
    if (start) survey.whole += nanoseconds() - start;
    *bad_index = call.bad_index;
    return failed;
}

static PyObject *run_one(PyObject *prepared, const Bound *bound) {
    if (!prepare_thread()) return PyErr_NoMemory();
    i64 bad_index;
    const int is_brief = PyTuple_GetItem(prepared, IS_BRIEF) == Py_True;
    PyThreadState *thread = is_brief ? NULL : PyEval_SaveThread();
    const int failed = execute(bound, &bad_index);
    if (thread) PyEval_RestoreThread(thread);
    if (!failed) return Py_NewRef(Py_None);
    return PyObject_CallFunction(PyTuple_GetItem(prepared, BAD_INDEX), "L", (long long)bad_index);
}

static PyObject *run(PyObject *prepared, PyObject *launch) {
    PyObject *record = bind_launch(prepared, launch);
    PyObject *result = record ? run_one(prepared, (const Bound *)PyBytes_AsString(record)) : NULL;
    Py_XDECREF(record);
    return result;
}

static PyObject *runner(PyObject *module, PyObject *prepared) {
    static PyMethodDef method = {"run", run, METH_O, "Run a launch of this prepared kernel."};
    return is_prepared(prepared) ? PyCFunction_New(&method, prepared) : NULL;
}

#include "shortcuts.h"

static PyObject *run_bound(PyObject *module, PyObject *list) {
    if (!prepare_thread()) return PyErr_NoMemory();
    PyObject *records = PySequence_Tuple(list);
    if (!records) return NULL;
    Py_ssize_t position = 0, count = PyTuple_Size(records);
    const Bound **bound = PyMem_Malloc(count * sizeof *bound);
    if (!bound) return Py_DECREF(records), PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (!(bound[i] = (const Bound *)PyBytes_AsString(PyTuple_GetItem(records, i))))
            return PyMem_Free(bound), Py_DECREF(records), NULL;
    i64 bad_index = 0;
    PyThreadState *thread = PyEval_SaveThread();
    while (position < count && !execute(bound[position], &bad_index)) position++;
    PyEval_RestoreThread(thread);
    PyMem_Free(bound);
    Py_DECREF(records);
    if (position == count) return Py_NewRef(Py_None);
    return Py_BuildValue("nL", position, (long long)bad_index);
}

static PyObject *take_survey(PyObject *module, PyObject *is_on) {
    const Survey last = survey;
    survey = (Survey){.is_on = is_on == Py_True};
    PyObject *log = PyBytes_FromStringAndSize((const char *)last.log, last.length * sizeof(i64));
    free(last.log);
    return Py_BuildValue("dN", last.whole / 1e9, log);
}

static PyObject *choose_team(PyObject *module, PyObject *args) {
    unsigned long long parallel, thread_number;
    if (!PyArg_ParseTuple(args, "KK", &parallel, &thread_number)) return NULL;
    use_team((Team){(void *)(uintptr_t)parallel, (void *)(uintptr_t)thread_number});
    return Py_NewRef(Py_None);
}

// Every kernel set is built from the same text, so the baseline answers for all.
static PyObject *struct_text(PyObject *module, PyObject *name) {
    const char *wanted = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!wanted) return NULL;
    for (const StructEntry *entry = baseline_kernels.structs; entry->name; entry++)
        if (!strcmp(entry->name, wanted)) return PyUnicode_FromString(entry->text);
    return PyErr_Format(PyExc_LookupError, "kernel_set.h lists no struct %s", wanted);
}

static PyObject *struct_of(PyObject *module, PyObject *name) {
    const char *wanted = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!wanted) return NULL;
    for (const KernelEntry *entry = baseline_kernels.kernels; entry->name; entry++)
        if (!strcmp(entry->name, wanted)) return PyUnicode_FromString(entry->plan);
    return PyErr_Format(PyExc_LookupError, "kernel_set.h lists no kernel %s", wanted);
}

static PyMethodDef methods[] = {
    {"kernel_sets", kernel_sets, METH_NOARGS, "The kernel sets that can run here, best first."},
    {"struct_text", struct_text, METH_O, "The body of a struct that was declared with PLAN."},
    {"struct_of", struct_of, METH_O, "The name of the struct that a kernel takes."},
    {"runner", runner, METH_O, "A function that runs a prepared kernel, which is its __self__."},
    {"bind", (PyCFunction)(void (*)(void))bind, METH_FASTCALL, "Resolve a launch for run_bound."},
    {"run_bound", run_bound, METH_O, "Run launches. Gives (position, index) for a bad index."},
    {"use_team", choose_team, METH_VARARGS, "Give the addresses of a Team's functions, or zeros."},
    {"survey", take_survey, METH_O, "Turn it on or off. Gives (whole, log) so far."},
    {"item_ids", item_ids, METH_VARARGS, "The ids of dict.get(d, key, default), as bytes."},
    {"class_ids", class_ids, METH_O, "The ids of the classes of weakly held objects, as bytes."},
    {"dict_ids", dict_ids, METH_O, "The ids of the __dict__ of weakly held objects, as bytes."},
    {"shortcuts", shortcuts, METH_O, "A module of an eager op's steps, on the engine's objects."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    if (!set_up_pool()) return PyErr_NoMemory();
    if (!(buffers_name = PyUnicode_InternFromString("buffers")) ||
        !(offsets_name = PyUnicode_InternFromString("offsets")) ||
        !(scalars_name = PyUnicode_InternFromString("scalars")) ||
        !(block_name = PyUnicode_InternFromString("block")) ||
        !(address_name = PyUnicode_InternFromString("address")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
#define X(name, result) #name " "
    if (module && PyModule_AddStringConstant(module, "instructions", INSTRUCTIONS(X)) < 0)
        Py_CLEAR(module);
    if (module && PyModule_AddIntConstant(module, "cache_bytes", (long)second_level_bytes()) < 0)
        Py_CLEAR(module);
    return module;
}
