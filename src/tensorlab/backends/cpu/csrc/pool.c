// The one thread pool. The caller works too, and waits only for tasks that another thread has
// started, so a worker that is asleep or descheduled delays nothing.
#include "platform.h"
#include "runtime.h"
#include "team.h"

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
    Gate gate;
} pool = {.gate = NEW_GATE};

static Key workspace_key;
static _Thread_local Team team;
static int is_child;  // GNU's OpenMP would wait for the threads that a fork has left behind

void relax(unsigned spins) {
    pause_core();
    if (spins % 256 == 255) yield_core();  // there may be more threads than cores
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
            enter(&pool.gate);
            atomic_fetch_add(&pool.sleepers, 1);
            if (!has_work(atomic_load(&pool.open), slot)) sleep_at(&pool.gate);
            atomic_fetch_sub(&pool.sleepers, 1);
            leave(&pool.gate);
            // Even if that job is over by now, the next one is likely to follow soon.
            deadline = nanoseconds() + SPIN_NANOSECONDS;
        }
    }
}

static ThreadResult work(void *slot) {
    if (!prepare_thread()) return 0;
    Worker worker = {(int)(intptr_t)slot, pages_of(workspace_key)};
    for (;;) {
        await_work(worker.slot);
        take_tasks(&worker);
    }
}

// Only the forking thread lives on in a child, so it starts with no workers and no job.
static void reset_in_child(void) {
    atomic_store(&pool.open, 0);
    atomic_store(&pool.unfinished, 0);
    atomic_store(&pool.busy, 0);
    atomic_store(&pool.sleepers, 0);
    pool.started = 0, is_child = 1;
    pool.gate = (Gate)NEW_GATE;
}

int set_up_pool(void) {
    after_fork(reset_in_child);
    return new_key(&workspace_key);
}

int prepare_thread(void) {
    if (pages_of(workspace_key)) return 1;
    void *memory = new_pages(WORKSPACE_BYTES);
    if (!memory) return 0;
    if (keep_pages(workspace_key, memory)) return 1;
    free_pages(memory);
    return 0;
}

Survey survey;

static void survey_tasks(const Call *call, i64 count, Task *task, const Worker *self) {
    i64 *log = realloc(survey.log, (survey.length + 2 + count) * sizeof *log);
    if (!log) abort();  // only a benchmark comes here
    survey.log = log, log += survey.length, survey.length += 2 + count;
    *log++ = call->threads, *log++ = count;
    for (i64 index = 0, start = nanoseconds(); index < count; start += log[index++]) {
        task(call, index, self);
        log[index] = nanoseconds() - start;
    }
}

void use_team(Team chosen) { team = is_child ? (Team){0} : chosen; }

typedef struct {
    const Call *call;
    Task *task;
    i64 count;
    int (*thread_number)(void);
    _Alignas(64) _Atomic i64 next;
} TeamJob;

static void work_in_team(void *data) {
    TeamJob *job = data;
    const int slot = job->thread_number();
    if (slot >= job->call->threads || !prepare_thread()) return;
    const Worker worker = {slot, pages_of(workspace_key)};
    for (i64 index; (index = atomic_fetch_add(&job->next, 1)) < job->count;)
        job->task(job->call, index, &worker);
}

void parallel_for(const Call *call, i64 count, Task *task) {
    Worker self = {0, pages_of(workspace_key)};
    if (survey.is_on) return survey_tasks(call, count, task, &self);
    if (count > 1 && call->threads > 1 && team.parallel) {
        // The team keeps its usual size, since another would end or start threads.
        TeamJob job = {call, task, count, team.thread_number};
        return team.parallel(work_in_team, &job, 0, 0);
    }
    // While another Python thread has the pool, this one works alone.
    if (count < 2 || call->threads < 2 || atomic_exchange(&pool.busy, 1)) {
        for (i64 index = 0; index < count; index++) task(call, index, &self);
        return;
    }
    // If the system refuses a thread, the others do its share.
    while (pool.started < call->threads - 1) start_thread(work, (void *)(intptr_t)++pool.started);
    pool.call = call, pool.task = task, pool.count = count;
    atomic_store(&pool.unfinished, count);
    atomic_store(&pool.open, (uint64_t)call->threads << COUNT_BITS | (uint64_t)count);
    if (atomic_load(&pool.sleepers)) {
        enter(&pool.gate);
        wake_all(&pool.gate);
        leave(&pool.gate);
    }
    take_tasks(&self);
    for (unsigned spins = 0; atomic_load(&pool.unfinished); spins++) relax(spins);
    atomic_store(&pool.busy, 0);
}

#define MOST_SHARED (4 * MAX_THREADS)

typedef struct {
    Call call;  // the first field, so that a task finds the others from it
    Task *task;
    i64 count;
    _Alignas(64) _Atomic char taken[MOST_SHARED];
} Shares;

// There is one call of this for each task, so one is always left.
static void take_from_share(const Call *call, i64 index, const Worker *worker) {
    Shares *s = (Shares *)call;
    index = worker->slot * s->count / call->threads;
    while (atomic_load(&s->taken[index]) || atomic_exchange(&s->taken[index], 1))
        index = (index + 1) % s->count;
    s->task(call, index, worker);
}

void parallel_for_shares(const Call *call, i64 count, Task *task) {
    if (count < 3 || count > MOST_SHARED) return parallel_for(call, count, task);
    Shares shares = {*call, task, count};
    parallel_for(&shares.call, count, take_from_share);
}
