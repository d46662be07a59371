// The ops of runtime/contract/decoding.py.

#define PLAIN (-1)  // the form of a weight that is not quantized
#define MOST_LAYERS 3

// Of a plain layer, only the sizes and the types count. Tasks take columns in steps of `step`.
PLAN(Projections, {
    i64 count, gated, tasks, step, steps;
    Quantized layer[];
});

// As quantized_parts, for `cols` whole columns of a plain weight.
static void plain_columns(const Call *call, i64 first, i64 cols, char *memory) {
    const Quantized *q = call->plan;
    const Grid x = {call->data[0], q->dtype, q->k, 1}, weight = {call->data[1], q->dtype, 1, q->k};
    const Grid sums =
        thin_product((float *)memory, x, grid_from(weight, 0, first), q->m, cols, q->k, q->dtype);
    for (i64 row = 0; row < q->m; row++)
        EACH_VECTOR(i, cols) {
            vf y = load(line_of(sums, row, cols).at + i * sizeof(float));
            if (call->data[3]) y += get(row_of(call->data[3], q->dtype, 0, q->n), first + i);
            put(row_of(call->data[4], q->dtype, row, q->n), first + i, y);
        }
}

// The tasks share out the columns of all the layers, laid end to end. If gated, a task takes the
// same columns of both. The count is not above 0 if it has none of `layer`.
INLINE Columns columns_of_task(const Projections *p, i64 task, i64 layer) {
    i64 before = 0;
    for (i64 n = 0; !p->gated && n < layer; n++) before += round_up(p->layer[n].n, p->step);
    const i64 first = larger(p->steps * task / p->tasks * p->step - before, 0);
    const i64 end = smaller(p->steps * (task + 1) / p->tasks * p->step - before, p->layer[layer].n);
    return columns_from(first, end - first);
}

// A read that starts in a new page takes about a microsecond, so let those of all layers overlap.
static void want_layers(const Call *call, const Projections *p, i64 task) {
    for (i64 n = 0; n < p->count; n++) {
        const Columns c = columns_of_task(p, task, n);
        if (c.count > 0 && p->layer[n].form != PLAIN)
            want_parts(&(Call){p->layer + n, call->data + 3 * n}, c, 0, 1);
    }
}

// If gated, the second result goes to the scratch.
static void projections_task(const Call *call, i64 task, const Worker *worker) {
    const Projections *p = call->plan;
    char *const *results = call->data + 1 + 3 * p->count;
    const Quantized *last = NULL;  // whose x is in the worker's memory
    for (i64 n = 0; n < p->count; n++) {
        const Quantized *q = p->layer + n;
        char *const *own = call->data + 1 + 3 * n;
        char *const data[] = {call->data[0], own[0], own[1], own[2], results[n]};
        const Columns c = columns_of_task(p, task, n);
        if (c.count <= 0) continue;
        if (q->form == PLAIN) {
            plain_columns(&(Call){q, data}, c.first, c.count, worker->memory);
            last = NULL;
            continue;
        }
        quantized_parts(&(Call){q, data}, c, 0, c.groups * q->parts, worker->memory,
                        last && places_alike(last, q));
        last = q;
    }
    if (!p->gated) return;
    const Quantized *q = p->layer;
    const Columns c = columns_of_task(p, task, 0);
    for (i64 row = 0; row < q->m; row++) {
        const Line gate = row_of(results[0], q->dtype, row, q->n);
        const Line up = row_of(results[1], q->dtype, row, q->n);
        for (i64 i = c.first; i < c.first + c.count; i += LANES) {
            const vf x = get(gate, i);
            put(gate, i, x * vsigmoid(x) * get(up, i));
        }
    }
}

static int projections(Call *call) {
    parallel_for(call, ((const Projections *)call->plan)->tasks, projections_task);
    return 0;
}

// Strides are along the tokens and the heads.
PLAN(CacheWrite, {
    i64 tokens, heads, kv_heads, width, size, dtype, task_tokens;
    i64 q_stride[2], k_stride[2], v_stride[2];
});

enum { CW_Q, CW_K, CW_V, CW_COS, CW_SIN, CW_SLOTS, CW_TURNED, CW_KEYS, CW_VALUES };

// Rounded on its own, as in an elementwise program, so that both give the same bits.
INLINE vf lone_product(vf a, vf b) {
    volatile vf product = a * b;
    return product;
}

INLINE void turn_head_as(const Call *call, i64 token, char *to, char *from, const i64 dtype) {
    const i64 half = ((const CacheWrite *)call->plan)->width / 2;
    EACH_VECTOR(i, half) {
        const vf cos = get(row_of(call->data[CW_COS], F32, token, half), i);
        const vf sin = get(row_of(call->data[CW_SIN], F32, token, half), i);
        const vf a = get(row_of(from, dtype, 0, half), i);
        const vf b = get(row_of(from, dtype, 1, half), i);
        put(row_of(to, dtype, 0, half), i, lone_product(a, cos) - lone_product(b, sin));
        put(row_of(to, dtype, 1, half), i, lone_product(b, cos) + lone_product(a, sin));
    }
}

static void turn_head(const Call *call, i64 token, char *to, char *from) {
    const i64 dtype = ((const CacheWrite *)call->plan)->dtype;
    if (dtype == F32) return turn_head_as(call, token, to, from, F32);
    if (dtype == BF16) return turn_head_as(call, token, to, from, BF16);
    turn_head_as(call, token, to, from, F16);
}

// Puts a head of the input `which` in its place.
static void write_head(const Call *call, i64 which, i64 token, i64 head) {
    const CacheWrite *p = call->plan;
    char *const *data = call->data;
    const i64 size = width_of(p->dtype), bytes = p->width * size;
    const i64 *stride = which == CW_Q ? p->q_stride : which == CW_K ? p->k_stride : p->v_stride;
    const i64 place = which == CW_Q ? token * p->heads + head
                                    : head * p->size + ((const int32_t *)data[CW_SLOTS])[token];
    char *from = data[which] + (token * stride[0] + head * stride[1]) * size;
    char *to = data[CW_TURNED + which] + place * bytes;
    if (p->heads && which != CW_V)
        turn_head(call, token, to, from);
    else
        memcpy(to, from, bytes);
}

static void cache_write_task(const Call *call, i64 task, const Worker *worker) {
    const CacheWrite *p = call->plan;
    EACH_OF_TASK(t, task, p->task_tokens, p->tokens)
        for (i64 which = CW_Q; which <= CW_V; which++)
            for (i64 h = 0; h < (which == CW_Q ? p->heads : p->kv_heads); h++)
                write_head(call, which, t, h);
}

INLINE int has_bad_slot(Call *call, const CacheWrite *p, const int32_t *slots) {
    for (i64 t = 0; t < p->tokens; t++)
        if (slots[t] < 0 || slots[t] >= p->size) return call->bad_index = slots[t], 1;
    return 0;
}

static int cache_write(Call *call) {
    const CacheWrite *p = call->plan;
    if (has_bad_slot(call, p, (const int32_t *)call->data[CW_SLOTS])) return 1;
    parallel_for(call, parts_of(p->tokens, p->task_tokens), cache_write_task);
    return 0;
}
