// Max pooling with channels in the lanes. A task takes rows of its output.

PLAN(MaxPool, {
    i64 batch, channels, dtype, task_rows;
    i64 staged_rows;  // if not 0, x is float32 with its channels first, and this many fit the
                      // workspace
    Axis axis[2];
});

INLINE vf tap_lanes(i64 tap) { return (vf)((vi){0} + (int32_t)tap); }

// x -> y, taps?
INLINE void max_pool_window(const Call *call, const Image *im, Place at, Taps y, const int plain) {
    const MaxPool *p = call->plan;
    const Taps x = taps_of(&im->x, at.x);
    const i64 pixel = output_pixel(im, at), channels = p->channels, across = im->x.gap * channels;
    const i64 down = im->y.gap * im->x.inputs * channels, taps = im->x.taps;
    const i64 first = input_element(im, at.item, y.start, x.start);
    const Line out = row_of(call->data[1], plain ? F32 : p->dtype, pixel, channels);
    const Line winners = row_of(call->data[2], I32, pixel, channels);
    i64 i = 0;
#define POOL(vectors, has_taps)                                                               \
    for (; i + (vectors - 1) * LANES < channels; i += vectors * LANES) {                      \
        vf best[vectors], winner[vectors];                                                    \
        UNROLLED(k, vectors)                                                                  \
            best[k] = splat(-INFINITY), winner[k] = tap_lanes(y.begin * taps + x.begin);      \
        for (i64 u = y.begin; u < y.end; u++)                                                 \
            for (i64 t = x.begin; t < x.end; t++)                                             \
                UNROLLED(k, vectors) {                                                        \
                    const i64 element = first + u * down + t * across + i + k * LANES;        \
                    const vf value = fetch(&im->source, element, plain);                      \
                    const vi wins = (value > best[k]) | (value != value);                     \
                    best[k] = pick(wins, value, best[k]);                                     \
                    if (has_taps) winner[k] = pick(wins, tap_lanes(u * taps + t), winner[k]); \
                }                                                                             \
        UNROLLED(k, vectors) put(out, i + k * LANES, best[k]);                                \
        if (has_taps)                                                                         \
            UNROLLED(k, vectors) put(winners, i + k * LANES, winner[k]);                      \
    }
    if (plain && call->data[2]) POOL(4, 1);
    if (plain && !call->data[2]) POOL(4, 0);
    POOL(1, call->data[2]);
#undef POOL
}

static void max_pool_task(const Call *call, i64 task, const Worker *worker) {
    const MaxPool *p = call->plan;
    Image im = {
        .channels = p->channels, .y = forward_walk(&p->axis[0]), .x = forward_walk(&p->axis[1])};
    im.source = source_of(call->data[0], p->dtype, input_element(&im, p->batch, 0, 0), p->dtype);
    i64 high = 0;  // the row after those in the workspace, counted through the whole batch
    EACH_OF_TASK(row, task, p->task_rows, p->batch * im.y.count) {
        Place at = {row / im.y.count, row % im.y.count, 0};
        const Taps y = taps_of(&im.y, at.y);
        const i64 height = im.y.inputs, width = im.x.inputs, above = at.item * height;
        const i64 top = larger(y.start, 0), bottom = y.start + (y.end - 1) * im.y.gap;
        if (p->staged_rows && above + bottom >= high) {
            const i64 rows = smaller(p->staged_rows, height - top);
            const char *item = call->data[0] + 4 * input_element(&im, at.item, 0, 0);
            const float *staged =
                pixels_as_floats(item, F32, p->channels, height * width, top * width, rows * width,
                                 (float *)worker->memory);
            high = above + top + rows;
            im.source.all.at = (char *)(staged - input_element(&im, at.item, top, 0));
        }
        if (p->staged_rows || item_is_plain(&im, at, y))
            for (; at.x < im.x.count; at.x++) max_pool_window(call, &im, at, y, 1);
        else
            for (; at.x < im.x.count; at.x++) max_pool_window(call, &im, at, y, 0);
    }
}

static int max_pool(Call *call) {
    const MaxPool *p = call->plan;
    parallel_for(call, parts_of(p->batch * p->axis[0].places, p->task_rows), max_pool_task);
    return 0;
}

// dy, taps -> dx. Each pixel asks the windows that cover it, so nothing is written twice.
INLINE void max_pool_pixel(const Call *call, const Image *im, Place at, Taps y, const int plain) {
    const MaxPool *p = call->plan;
    const Taps x = taps_of(&im->x, at.x);
    const Source winners = source_of(call->data[1], I32, im->source.all.count, I32);
    const Line dx =
        row_of(call->data[2], plain ? F32 : p->dtype, output_pixel(im, at), p->channels);
    EACH_VECTOR(i, dx.count) {
        vf sum = {0};
        for (i64 u = y.begin; u < y.end; u++) {
            const i64 row = input_element(im, at.item, y.start + u * im->y.gap, x.start) + i;
            const i64 row_tap = (im->y.tap + u * im->y.tap_step) * p->axis[1].kernel + im->x.tap;
            for (i64 t = x.begin; t < x.end; t++) {
                const i64 element = row + t * im->x.gap * dx.count;
                const vi won =
                    (vi)fetch(&winners, element, plain) == (int32_t)(row_tap + t * im->x.tap_step);
                sum += pick(won, fetch(&im->source, element, plain), (vf){0});
            }
        }
        put(dx, i, sum);
    }
}

static void max_pool_backward_task(const Call *call, i64 task, const Worker *worker) {
    const MaxPool *p = call->plan;
    const Axis *height = &p->axis[0], *width = &p->axis[1];
    const i64 size = p->batch * height->places * width->places * p->channels;
    Image im = {source_of(call->data[0], p->dtype, size, p->dtype), p->channels};
    EACH_OF_TASK(row, task, p->task_rows, p->batch * height->pixels) {
        Place at = {row / height->pixels, row % height->pixels / height->stride};
        im.y = backward_walk(height, row % height->pixels % height->stride);
        const Taps y = taps_of(&im.y, at.y);
        for (i64 phase = 0; phase < phases_of(width); phase++) {
            im.x = backward_walk(width, phase);
            if (item_is_plain(&im, at, y))
                for (at.x = 0; at.x < im.x.count; at.x++) max_pool_pixel(call, &im, at, y, 1);
            else
                for (at.x = 0; at.x < im.x.count; at.x++) max_pool_pixel(call, &im, at, y, 0);
        }
    }
}

static int max_pool_backward(Call *call) {
    const MaxPool *p = call->plan;
    parallel_for(call, parts_of(p->batch * p->axis[0].pixels, p->task_rows),
                 max_pool_backward_task);
    return 0;
}
