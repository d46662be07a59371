// The squared norm of many tensors, and the optimizer step over many parameters. Their elements are
// numbered end to end and dealt out evenly, so small and large tensors share the threads alike.

PLAN(Member, {
    i64 end;  // one past the number of its last element
    i64 dtype, gradient_dtype;
});

PLAN(Many, {
    i64 count, task_elements;
    i64 moments;  // 0 for SGD, 1 for momentum, 2 for AdamW; they are float32
    i64 has_remainders;
    i64 totals;  // elements of the squared norm: 1, a pair, or that and Adam's two corrections
    Member member[];
});

INLINE i64 many_tasks(const Many *p) {
    return parts_of(p->member[p->count - 1].end, p->task_elements);
}

// The part of tensor `t` that belongs to a task, as a line of `data`.
INLINE Line part_of(const Many *p, i64 t, i64 task, char *data, i64 dtype) {
    const i64 start = t ? p->member[t - 1].end : 0, first = larger(start, task * p->task_elements);
    const i64 count = smaller(p->member[t].end, (task + 1) * p->task_elements) - first;
    return (Line){data + (first - start) * width_of(dtype), dtype, 1, count};
}

// contract.kernels.LARGE and shrink.
#define LARGE 0x1p32
#define SHRINK 0x1p-64

static double large_squares(const Call *call, i64 task) {
    const Many *p = call->plan;
    double total = 0;
    for (i64 t = 0; t < p->count; t++) {
        const Line x = part_of(p, t, task, call->data[t], p->member[t].dtype);
        for (i64 i = 0; i < x.count && isfinite(total); i++) {
            const double value = get_one(x, i);
            if (!(fabs(value) <= LARGE)) total += value * value;
        }
    }
    return total;
}

// Scratch is two doubles for each task: the sums of all its squares, and of the large ones.
static void sum_squares_task(const Call *call, i64 task, const Worker *worker) {
    const Many *p = call->plan;
    Sum sum = {0};
    for (i64 t = 0; t < p->count; t++) {
        const Line x = part_of(p, t, task, call->data[t], p->member[t].dtype);
        EACH_VECTOR(i, x.count) {
            const vf value = get(x, i);
            sum_add(&sum, value * value);
        }
    }
    double *sums = (double *)call->data[p->count + 1] + 2 * task;
    sums[0] = sum_total(&sum);
    sums[1] = p->totals == 1 || sums[0] < LARGE * LARGE ? 0 : large_squares(call, task);
}

static int sum_squares(Call *call) {
    const Many *p = call->plan;
    parallel_for(call, many_tasks(p), sum_squares_task);
    for (i64 which = 0; which < p->totals; which++) {
        double total = 0;
        for (i64 task = 0; task < many_tasks(p); task++)
            total += ((double *)call->data[p->count + 1])[2 * task + which];
        ((float *)call->data[p->count])[which] = (float)(which ? total * SHRINK * SHRINK : total);
    }
    return 0;
}

// The fields of kernels.StepScalars, which also states the rule.
enum { LR, KEEP, L2, BETA1, REST1, BETA2, REST2, EPS, UNBIAS1, UNBIAS2, MAX_NORM, STEP_SCALARS };

static void optimizer_task(const Call *call, i64 task, const Worker *worker) {
    const Many *p = call->plan;
    const i64 moments = p->moments, has_remainders = p->has_remainders;
    float s[STEP_SCALARS], clip = 1;
    for (int i = 0; i < STEP_SCALARS; i++) s[i] = (float)call->scalars[i];
    const float *totals = (const float *)call->data[0];
    if (totals) {
        const float norm = isfinite(totals[0]) ? __builtin_sqrtf(totals[0])
                                               : __builtin_sqrtf(totals[1]) / (float)SHRINK;
        clip = fminf(s[MAX_NORM] / norm, 1);
    }
    for (int i = 2; i < p->totals; i++) s[UNBIAS1 + i - 2] = totals[i];
    for (i64 t = 0; t < p->count; t++) {
        char *const *data = call->data + 1 + t;
        const Line gradient = part_of(p, t, task, data[0], p->member[t].gradient_dtype);
        const Line weight = part_of(p, t, task, data[p->count], p->member[t].dtype);
        const Line first = moments > 0 ? part_of(p, t, task, data[2 * p->count], F32) : weight;
        const Line second = moments > 1 ? part_of(p, t, task, data[3 * p->count], F32) : weight;
        const Line rest =
            has_remainders ? part_of(p, t, task, data[(2 + moments) * p->count], F32) : weight;
        const i64 stored = p->member[t].dtype;
        EACH_VECTOR(i, weight.count) {
            vf w = get(weight, i);
            if (has_remainders) {
                const vf whole = w + get(rest, i);
                w = pick(rounded_to(whole, stored) == w, whole, w);
            }
            const vf g = get(gradient, i) * clip + s[L2] * w;
            vf direction = g;
            if (moments == 1) {
                direction = s[BETA1] * get(first, i) + g;
                put(first, i, direction);
            } else if (moments == 2) {
                const vf m = s[BETA1] * get(first, i) + s[REST1] * g;
                const vf v = s[BETA2] * get(second, i) + s[REST2] * g * g;
                put(first, i, m), put(second, i, v);
                direction = m * s[UNBIAS1] / (vsqrt(v * s[UNBIAS2]) + s[EPS]);
            }
            w = w * s[KEEP] - s[LR] * direction;
            put(weight, i, w);
            if (has_remainders) put(rest, i, w - rounded_to(w, stored));
        }
    }
}

static int optimizer_step(Call *call) {
    const Many *p = call->plan;
    if (p->totals && !isfinite(((float *)call->data[0])[p->totals > 1])) return 0;
    parallel_for(call, many_tasks(p), optimizer_task);
    return 0;
}
