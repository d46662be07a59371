// Where each of the dense `values` would go into the dense, ascending x. Both have one type.

PLAN(Search, { i64 dtype, size, count, is_right, task_values; });

#define SEARCHES 8  // side by side, so that no load waits for the one before

// Each answer is from its place to `rest` further on. NaN is the largest value.
#define SEARCH(PASSES)                                                                   \
    for (i64 i = first; i < end; i += SEARCHES) {                                        \
        const T *x = (const T *)call->data[0];                                           \
        T values[SEARCHES];                                                              \
        i64 places[SEARCHES] = {0};                                                      \
        UNROLLED(k, SEARCHES) values[k] = ((T *)call->data[1])[smaller(i + k, end - 1)]; \
        for (i64 rest = p->size, step; rest; rest -= step) {                             \
            step = (rest + 1) / 2;                                                       \
            UNROLLED(k, SEARCHES) {                                                      \
                const T probe = x[places[k] + step - 1], value = values[k];              \
                places[k] += step & -(i64)(PASSES);                                      \
            }                                                                            \
        }                                                                                \
        UNROLLED(k, SEARCHES) out[smaller(i + k, end - 1)] = (int32_t)places[k];         \
    }

static void search_task(const Call *call, i64 task, const Worker *worker) {
    const Search *p = call->plan;
    const i64 first = task * p->task_values, end = smaller(first + p->task_values, p->count);
    int32_t *out = (int32_t *)call->data[2];
#define EITHER_SIDE                                 \
    if (p->is_right)                                \
        SEARCH((probe <= value) | (value != value)) \
    else                                            \
        SEARCH(!(probe >= value) & (probe == probe))
    switch (p->dtype) {
    case F32:
        WITH_TYPE(float, EITHER_SIDE);
    case F64:
        WITH_TYPE(double, EITHER_SIDE);
    case I32:
        WITH_TYPE(int32_t, EITHER_SIDE);
    case I64:
        WITH_TYPE(i64, EITHER_SIDE);
    }
#undef EITHER_SIDE
}

#undef SEARCH

static int searchsorted(Call *call) {
    const Search *p = call->plan;
    parallel_for(call, parts_of(p->count, p->task_values), search_task);
    return 0;
}
