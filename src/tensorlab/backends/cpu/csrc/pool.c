// The one thread pool. The caller works too, and waits only for tasks that another thread has
// started, so a worker that is asleep or descheduled delays nothing.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "runtime.h"

// Long enough to bridge the Python between two ops; waking a sleeper costs far more than a spin.
#define SPIN_NANOSECONDS 1000000
#define COUNT_BITS 48
#define COUNT_MASK ((UINT64_C(1) << COUNT_BITS) - 1)

static struct {
    // How many threads may join, above the number of tasks not yet started. Whoever takes a task
    // off it may read the job, which stands until that task is done.
    _Alignas(64) _Atomic uint64_t open;
    _Alignas(64) _Atomic i64 unfinished;
    _Alignas(64) const Call *call;
    Task *task;
    i64 count;
    _Atomic int busy, sleepers;
    int started;  // workers; their slots are 1...started
    pthread_mutex_t lock;
    pthread_cond_t wake;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t workspace_key;

void relax(unsigned spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (spins % 256 == 255) sched_yield();  // there may be more threads than cores
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (i64)now.tv_sec * 1000000000 + now.tv_nsec;
}

static int has_work(uint64_t open, int slot) {
    return (open & COUNT_MASK) && (int)(open >> COUNT_BITS) > slot;
}

static void take_tasks(const Worker *worker) {
    uint64_t open = atomic_load(&pool.open);
    while (has_work(open, worker->slot)) {
        if (!atomic_compare_exchange_weak(&pool.open, &open, open - 1)) continue;
        pool.task(pool.call, pool.count - (i64)(open & COUNT_MASK), worker);
        atomic_fetch_sub(&pool.unfinished, 1);
        open = atomic_load(&pool.open);
    }
}

static void await_work(int slot) {
    i64 deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 0; !has_work(atomic_load(&pool.open), slot); spins++) {
        relax(spins);
        if (spins % 64 == 63 && nanoseconds() > deadline) {
            pthread_mutex_lock(&pool.lock);
            atomic_fetch_add(&pool.sleepers, 1);
            if (!has_work(atomic_load(&pool.open), slot)) pthread_cond_wait(&pool.wake, &pool.lock);
            atomic_fetch_sub(&pool.sleepers, 1);
            pthread_mutex_unlock(&pool.lock);
            // Even if that job is over by now, the next one is likely to follow soon.
            deadline = nanoseconds() + SPIN_NANOSECONDS;
        }
    }
}

static void *work(void *slot) {
    if (!prepare_thread()) return NULL;
    Worker worker = {(int)(intptr_t)slot, pthread_getspecific(workspace_key)};
    for (;;) {
        await_work(worker.slot);
        take_tasks(&worker);
    }
}

static void start_workers(int wanted) {
    sigset_t all, before;  // signals belong to Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.started < wanted) {
        pthread_t thread;
        // If the system refuses a thread, the others do its share.
        if (pthread_create(&thread, NULL, work, (void *)(intptr_t)++pool.started) == 0)
            pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Only the forking thread lives on in a child, so it starts with no workers and no job.
static void reset_in_child(void) {
    atomic_store(&pool.open, 0);
    atomic_store(&pool.unfinished, 0);
    atomic_store(&pool.busy, 0);
    atomic_store(&pool.sleepers, 0);
    pool.started = 0;
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
}

static void set_up(void) {
    pthread_key_create(&workspace_key, free);
    pthread_atfork(NULL, NULL, reset_in_child);
}

int prepare_thread(void) {
    pthread_once(&once, set_up);
    if (pthread_getspecific(workspace_key)) return 1;
    void *memory;
    if (posix_memalign(&memory, 4096, WORKSPACE_BYTES)) return 0;
    if (pthread_setspecific(workspace_key, memory) == 0) return 1;
    free(memory);
    return 0;
}

void parallel_for(const Call *call, i64 count, Task *task) {
    Worker self = {0, pthread_getspecific(workspace_key)};
    // While another Python thread has the pool, this one works alone.
    if (count < 2 || call->threads < 2 || atomic_exchange(&pool.busy, 1)) {
        for (i64 index = 0; index < count; index++) task(call, index, &self);
        return;
    }
    if (pool.started < call->threads - 1) start_workers(call->threads - 1);
    pool.call = call, pool.task = task, pool.count = count;
    atomic_store(&pool.unfinished, count);
    atomic_store(&pool.open, (uint64_t)call->threads << COUNT_BITS | (uint64_t)count);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    take_tasks(&self);
    for (unsigned spins = 0; atomic_load(&pool.unfinished); spins++) relax(spins);
    atomic_store(&pool.busy, 0);
}
