// Group norm of dense x [batch, groups, width, pixels], with a weight and a bias for each of the
// groups * width channels. There are at least LANES pixels. A task takes whole groups.

// A group that is not float32 goes through a third of the workspace.
PLAN(GroupNorm, {
    i64 batch, groups, width, pixels, task_groups;
    i64 dtype[6];  // of each operand
});

// Operand `position` of group `row` as floats: where it lies, or in part `part` of the workspace.
INLINE float *group_floats(const Call *call, int position, i64 row, int part, const Worker *worker,
                           const int is_read) {
    const GroupNorm *p = call->plan;
    const Line x = row_of(call->data[position], p->dtype[position], row, p->width * p->pixels);
    float *room = (float *)worker->memory + part * x.count;
    return is_read ? (float *)as_floats(x, room).at : x.dtype == F32 ? (float *)x.at : room;
}

INLINE void store_group(const Call *call, int position, i64 row, const float *values) {
    const GroupNorm *p = call->plan;
    const Line y = row_of(call->data[position], p->dtype[position], row, p->width * p->pixels);
    if (y.dtype != F32) copy_line(y, row_of(values, F32, 0, y.count));
}

INLINE float channel_value(const Call *call, int position, i64 channel, float absent) {
    const GroupNorm *p = call->plan;
    if (!call->data[position]) return absent;
    return get_one(row_of(call->data[position], p->dtype[position], 0, channel + 1), channel);
}

// A group is standardized as (x * 0.5 - centre) * factor + shift. Halves cannot overflow when they
// are subtracted, and the shift is what rounding the centre loses.
typedef struct {
    float centre, factor, shift;
} Standard;

INLINE vf standardized(vf x, Standard s) { return (x * 0.5f - s.centre) * s.factor + s.shift; }

static Standard standard_of(const float *x, i64 count, double eps) {
    double mean, squares;
    squares_of_line(x, count, 1, 1.0 / count, &mean, &squares);
    const double factor = 2 / __builtin_sqrt(squares / count + eps);
    const float centre = (float)(mean / 2);
    return (Standard){centre, (float)factor, (float)((centre - mean / 2) * factor)};
}

// x, weight?, bias? -> y
static void group_norm_task(const Call *call, i64 task, const Worker *worker) {
    const GroupNorm *p = call->plan;
    const i64 pixels = p->pixels;
    EACH_OF_TASK(row, task, p->task_groups, p->batch * p->groups) {
        const float *x = group_floats(call, 0, row, 0, worker, 1);
        float *y = group_floats(call, 3, row, 1, worker, 0);
        const Standard s = standard_of(x, p->width * pixels, call->scalars[0]);
        for (i64 k = 0, channel = row % p->groups * p->width; k < p->width; k++, channel++) {
            const float weight = channel_value(call, 1, channel, 1);
            const float bias = channel_value(call, 2, channel, 0);
            EACH_FULL_VECTOR(i, pixels)
                store(y + k * pixels + i,
                      standardized(load(x + k * pixels + i), s) * weight + bias);
        }
        store_group(call, 3, row, y);
    }
}

static int group_norm(Call *call) {
    const GroupNorm *p = call->plan;
    parallel_for_shares(call, parts_of(p->batch * p->groups, p->task_groups), group_norm_task);
    return 0;
}

// x, weight?, dy -> dx, dweight?, dbias?. Scratch is double [batch, channels, 2]: each item's share
// of the last two.
static void group_norm_backward_task(const Call *call, i64 task, const Worker *worker) {
    const GroupNorm *p = call->plan;
    const i64 pixels = p->pixels, count = p->width * pixels;
    EACH_OF_TASK(row, task, p->task_groups, p->batch * p->groups) {
        const float *x = group_floats(call, 0, row, 0, worker, 1);
        const float *dy = group_floats(call, 2, row, 1, worker, 1);
        float *dx = group_floats(call, 3, row, 2, worker, 0);
        const Standard s = standard_of(x, count, call->scalars[0]);
        const i64 first = row % p->groups * p->width;
        double level = 0, tilt = 0, *shares = (double *)call->data[6] + 2 * row * p->width;
        for (i64 k = 0; k < p->width; k++) {
            const float *own = x + k * pixels, *slopes = dy + k * pixels;
            Sum along = {0}, plain = {0};
            for (i64 i = 0; i + LANES <= pixels; i += LANES) {
                sum_add(&along, load(slopes + i) * standardized(load(own + i), s));
                sum_add(&plain, load(slopes + i));
            }
            if (pixels % LANES) {
                const vf last = last_lanes((const char *)slopes, F32, pixels, 0);
                sum_add(&along, last * standardized(load(own + pixels - LANES), s));
                sum_add(&plain, last);
            }
            const double weight = channel_value(call, 1, first + k, 1);
            tilt += weight * (shares[2 * k] = sum_total(&along));
            level += weight * (shares[2 * k + 1] = sum_total(&plain));
        }
        const float mean = (float)(level / count), slope = (float)(tilt / count);
        for (i64 k = 0; k < p->width; k++) {
            const float weight = channel_value(call, 1, first + k, 1), factor = s.factor / 2;
            EACH_FULL_VECTOR(i, pixels) {
                const vf y = standardized(load(x + k * pixels + i), s);
                const vf g = load(dy + k * pixels + i) * weight - mean;
                store(dx + k * pixels + i, (g - y * slope) * factor);
            }
        }
        store_group(call, 3, row, dx);
    }
}

static int group_norm_backward(Call *call) {
    const GroupNorm *p = call->plan;
    const i64 channels = p->groups * p->width;
    parallel_for_shares(call, parts_of(p->batch * p->groups, p->task_groups),
                        group_norm_backward_task);
    double *totals = (double *)call->data[6];
    for (i64 item = 1; item < p->batch; item++)
        for (i64 i = 0; i < 2 * channels; i++) totals[i] += totals[2 * item * channels + i];
    for (int which = 0; which < 2; which++) {
        const Line out = row_of(call->data[4 + which], p->dtype[4 + which], 0, channels);
        for (i64 i = 0; call->data[4 + which] && i < channels; i++)
            put_one(out, i, (float)totals[2 * i + which]);
    }
    return 0;
}
