// fused_projections and cached_projections of runtime/contract/decoding.py. A task does the work on
// either side of its products itself, so that no thread waits for a launch of one task.

// A Projections follows it. A part that is absent has no rows.
PLAN(FusedProjections, {
    Rows norm;
    CacheWrite write;
});

// The operands after those of the layers. The outputs begin at FP_COS if there is no cache.
enum { FP_WEIGHT, FP_BIAS, FP_ADDEND, FP_COS, FP_SIN, FP_SLOTS, FP_Q, FP_K, FP_V, FP_TURNED };
enum { FP_KEYS = FP_TURNED + 1, FP_VALUES, FP_DONE };

INLINE const Projections *products_of(const Call *call) {
    return (const Projections *)((const FusedProjections *)call->plan + 1);
}

INLINE char *const *extras_of(const Call *call) {
    return call->data + 1 + 3 * products_of(call)->count;
}

// Whoever computes the last columns of a head writes it. FP_DONE counts the columns of each head.
static void write_finished_heads(const Call *call, i64 task) {
    const CacheWrite *w = &((const FusedProjections *)call->plan)->write;
    const Projections *p = products_of(call);
    char *const *at = extras_of(call);
    char *const data[] = {at[FP_Q],     at[FP_K],      at[FP_V],    at[FP_COS],   at[FP_SIN],
                          at[FP_SLOTS], at[FP_TURNED], at[FP_KEYS], at[FP_VALUES]};
    _Atomic i64 *done = (_Atomic i64 *)at[FP_DONE];
    for (i64 n = CW_Q; n <= CW_V; done += n == CW_Q ? w->heads : w->kv_heads, n++) {
        const Columns c = columns_of_task(p, task, n);
        for (i64 col = c.first, mine; col < c.first + c.count; col += mine) {
            const i64 head = col / w->width;
            mine = smaller((head + 1) * w->width, c.first + c.count) - col;
            if (mine < w->width && atomic_fetch_add(done + head, mine) + mine < w->width) continue;
            for (i64 t = 0; t < w->tokens; t++) write_head(&(Call){w, data}, n, t, head);
        }
    }
}

static void fused_projections_task(const Call *call, i64 task, const Worker *worker) {
    const FusedProjections *f = call->plan;
    const Projections *p = products_of(call);
    char *const *extras = extras_of(call);
    char *const *results = extras + (f->write.tokens ? FP_Q : FP_COS);
    char *data[1 + 4 * MOST_LAYERS];
    const i64 inputs = extras - call->data;
    for (i64 i = 0; i < inputs; i++) data[i] = call->data[i];
    for (i64 i = 0; i < larger(p->count, 2); i++) data[inputs + i] = results[i];  // or the scratch
    if (p->count > 1) want_layers(call, p, task);
    Worker rest = *worker;
    if (f->norm.rows) {  // it is small, so each task makes all of it
        char *const operands[] = {data[0], extras[FP_WEIGHT], extras[FP_BIAS], worker->memory};
        norm_task(&(Call){&f->norm, operands, call->scalars}, 0, worker);
        data[0] = worker->memory;
        rest.memory += round_up(f->norm.rows * f->norm.cols * sizeof(float), 64);
    }
    if (p->count == 1) {
        data[QUANTIZED_ADDEND] = extras[FP_ADDEND];
        return quantized_gemv_task(&(Call){p->layer, data}, task, &rest);
    }
    projections_task(&(Call){p, data}, task, &rest);
    if (f->write.tokens) write_finished_heads(call, task);
}

static int fused_projections(Call *call) {
    const CacheWrite *w = &((const FusedProjections *)call->plan)->write;
    const Projections *p = products_of(call);
    char *const *extras = extras_of(call);
    if (w->tokens) {
        if (has_bad_slot(call, w, (const int32_t *)extras[FP_SLOTS])) return 1;
        for (i64 head = 0; head < w->heads + 2 * w->kv_heads; head++)
            atomic_init((_Atomic i64 *)extras[FP_DONE] + head, 0);
    }
    if (p->count == 1) start_shared_groups(p->layer, extras[FP_COS + 1]);
    parallel_for(call, p->tasks, fused_projections_task);
    return 0;
}
