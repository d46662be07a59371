// What the kernels, the thread pool and the Python module share.
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef int64_t i64;

// The element types that kernels read and write. native.py uses the same numbers.
enum { F32, F16, BF16, I32, U8, I8, I16, U32, I64, F64 };

// Older compilers come with assemblers that lack its instructions.
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define BUILDS_MATRIX_UNIT
#endif

#define MAX_THREADS 256
#define WORKSPACE_BYTES (2 << 20)

// One launch. `plan` is the kernel's own struct of int64 fields, which its planner packs in order.
// `data` has the address of each input, then of each output, then of the scratch memory, if any.
typedef struct {
    const void *plan;
    char *const *data;
    const double *scalars;
    int threads;
    i64 bad_index;  // set by a kernel that returns 1
} Call;

typedef int Kernel(Call *call);

// Declares a struct that a planner fills, and keeps its text, from which structs.py learns the
// fields. A field is an i64, another such struct, or an array of either, so there is no padding.
#define PLAN(name, ...)              \
    typedef struct __VA_ARGS__ name; \
    static const char name##_text[] = TEXT_OF(__VA_ARGS__)
#define TEXT_OF(...) #__VA_ARGS__

typedef struct {
    const char *name, *text;
} StructEntry;

typedef struct {
    const char *name;
    Kernel *run;
    const char *plan;  // the name of the struct that it takes
} KernelEntry;

// All kernels, built for one instruction set.
typedef struct {
    int lanes, tile_rows, tile_cols;
    const KernelEntry *kernels;  // ends with a null name
    const StructEntry *structs;  // likewise
} KernelSet;

extern const KernelSet avx512_kernels, avx2_kernels, neon_kernels, baseline_kernels;

typedef struct {
    int slot;      // below the call's thread count, and distinct among the threads of one call
    char *memory;  // WORKSPACE_BYTES of this thread's own, aligned to 64
} Worker;

typedef void Task(const Call *call, i64 index, const Worker *worker);

// Runs task 0...count-1 and returns when all are done. Which thread runs which task varies, so a
// result may depend on the task's index but never on the worker.
void parallel_for(const Call *call, i64 count, Task *task);

// The same, but each thread starts with its own share of the tasks, in order. So from one call to
// the next it meets the same part of an operand, which is still in its cache.
void parallel_for_shares(const Call *call, i64 count, Task *task);

// While it is on, `parallel_for` runs each task on the caller's thread and times it, so that one
// can work out how the call would go with a core for each of its threads. Times are in nanoseconds.
typedef struct {
    int is_on;
    i64 *log, length;  // for each `parallel_for`: its threads, its count, and the time of each task
    i64 whole;         // of the kernels, with what they do outside their tasks
} Survey;

extern Survey survey;

// One turn of a loop that waits for another thread; `spins` counts the turns.
void relax(unsigned spins);

// Called once, before all else. Returns 0 if the system refuses.
int set_up_pool(void);

// Readies the calling thread for `parallel_for`. Returns 0 if there is no memory.
int prepare_thread(void);
