// Another library's OpenMP threads, which run our tasks in the place of the pool's workers. Two
// sets of threads that both spin when idle would take the cores from each other.
#pragma once

typedef struct {
    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void);
} Team;  // GOMP_parallel and omp_get_thread_num, or nulls for our own workers

// Applies to the calling thread's launches.
void use_team(Team team);
