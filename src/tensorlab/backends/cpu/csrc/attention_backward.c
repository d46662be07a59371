// The gradients of attention in one pass, with the weights computed again from the saved lse.
// A task owns the dk and dv of one key head, so nothing is added atomically. With too few key heads
// for the threads, the queries of each are dealt out to several parts, which are summed at the end.
//
// Scratch, in float rows of the padded width: dk and dv, [2, keys], for each part of each key head,
// or for each thread if there is one part; then, with chosen chunks, dq, [range], for each thread.

enum { AT_DOUT = AT_LSE + 1, AT_DQ, AT_DK, AT_DV, AT_DSCORES, AT_SCRATCH };

typedef struct {
    float *memory, *dk, *dv;
    float *dq;  // with chosen chunks: the sums so far for the range
    i64 first;
    float mean[MAX_RANGE];  // of the weights' gradients under the weights, which is dout . out
} Backward;

static void find_means(const Call *call, i64 batch, i64 head, i64 rows, Backward *b) {
    const Attention *p = call->plan;
    const Grid dout = dense_head_of(call->data[AT_DOUT], p, batch, head);
    const Grid out = dense_head_of(call->data[AT_OUT], p, batch, head);
    for (i64 row = b->first, end = row + rows; row < end; row++) {
        const Line x = line_of(dout, row, p->width), y = line_of(out, row, p->width);
        fetch_line(line_of(dout, smaller(row + ROWS_AHEAD, end - 1), p->width));
        fetch_line(line_of(out, smaller(row + ROWS_AHEAD, end - 1), p->width));
        vf sum = {0};
        EACH_VECTOR(d, p->width) sum += get(x, d) * get(y, d);
        b->mean[row - b->first] = lane_sum(sum);
    }
}

// sums [keys, padded width] += weights [keys, queries] times rows [queries, padded width].
OUT_OF_LINE void add_to_keys(float *sums, const float *weights, const float *rows, const Pair *pair,
                             i64 padded) {
    for (i64 d = 0; d < padded; d += TILE_COLS)
        run_tiles_here((Tile){.depth = pair->queries,
                              .cols = smaller(TILE_COLS, padded - d),
                              .a = weights,
                              .a_row = TILE_COLS,
                              .a_step = 1,
                              .b = rows + d,
                              .b_step = padded,
                              .c = sums + d,
                              .c_row = padded,
                              .add = sums + d,
                              .add_row = padded},
                       pair->keys);
}

// Turns scores into weights, and the weights' gradients into the scores'.
static void score_gradients(float *scores, float *gradients, const Pair *pair, const float *lse,
                            const float *mean) {
    EACH_VECTOR(i, pair->lanes) {
        const vf shift = load(lse + i), centre = load(mean + i);
        for (i64 at = i; at < pair->keys * TILE_COLS; at += TILE_COLS) {
            const vf weight = exp_weight(load(scores + at) - shift);
            store(scores + at, weight);
            store(gradients + at,
                  pick(weight == 0.0f, splat(0), weight * (load(gradients + at) - centre)));
        }
    }
}

static void store_score_gradients(const Call *call, const Pair *pair, const float *gradients) {
    const Attention *p = call->plan;
    const Group *g = pair->group;
    for (i64 i = 0; i < pair->queries; i++) {
        const i64 row = (g->batch * p->heads + g->head) * p->queries + g->row[pair->first + i];
        copy_elements((float *)call->data[AT_DSCORES] + row * p->keys + pair->key, 1, gradients + i,
                      TILE_COLS, pair->keys, 4);
    }
}

// A group's queries and their gradients, as rows and as panels.
typedef struct {
    const Backward *task;
    float *q_rows, *dout_rows, *q, *dout, *dq, *scores, *gradients;
    float lse[GROUP], mean[GROUP];
} Queries;

static void load_queries(const Call *call, const Group *g, Queries *q) {
    const Attention *p = call->plan;
    const i64 width = p->width, padded = round_up(width, LANES);
    const float *lse = lse_of(call, g->batch, g->head);
    gather_rows(q->dout_rows, dense_head_of(call->data[AT_DOUT], p, g->batch, g->head), g, width,
                1);
    for (i64 i = 0; i < g->count; i++)
        q->mean[i] = q->task->mean[g->row[i] - q->task->first], q->lse[i] = lse[g->row[i]];
    for (i64 i = g->count; i % LANES; i++) q->mean[i] = 0, q->lse[i] = INFINITY;
    const Grid queries = head_of(call->data[AT_Q], p, p->q_stride, g->batch, g->head);
    gather_rows(q->q_rows, queries, g, width, (float)call->scalars[0]);
    // A query that sees no key gives nothing to any, even if it is NaN.
    for (i64 i = 0; i < g->count; i++) {
        if (q->lse[i] != INFINITY) continue;
        memset(q->q_rows + i * padded, 0, padded * sizeof(float));
        memset(q->dout_rows + i * padded, 0, padded * sizeof(float));
    }
    rows_to_panels(q->q, q->q_rows, g->count, width);
    rows_to_panels(q->dout, q->dout_rows, g->count, width);
}

static void backward_pair(const Call *call, const Pair *pair, const Keys *keys, void *state) {
    const Queries *q = state;
    const i64 width = ((const Attention *)call->plan)->width, padded = round_up(width, LANES);
    const i64 first = pair->first, key = pair->key, panel = panel_offset(pair, width);
    times_panel(q->scores, keys->k, q->q + panel, pair, width, keys->ahead);
    mask_scores(call, pair, q->scores);
    times_panel(q->gradients, keys->v, q->dout + panel, pair, width, keys->ahead);
    score_gradients(q->scores, q->gradients, pair, q->lse + first, q->mean + first);
    if (call->data[AT_DSCORES]) store_score_gradients(call, pair, q->gradients);
    add_to_keys(q->task->dv + key * padded, q->scores, q->dout_rows + first * padded, pair, padded);
    add_to_keys(q->task->dk + key * padded, q->gradients, q->q_rows + first * padded, pair, padded);
    add_weighted_rows(q->dq + panel, NULL, keys->k, keys->k_finite, q->gradients, pair, width);
}

static void backward_group(const Call *call, const Group *g, void *state) {
    const Attention *p = call->plan;
    const Backward *b = state;
    const float scale = (float)call->scalars[0];
    const i64 width = p->width, padded = round_up(width, LANES);
    const i64 size = round_up(g->count, TILE_COLS) * padded, tile = KEY_TILE * TILE_COLS;
    Queries q;
    q.task = b, q.q_rows = b->memory, q.dout_rows = q.q_rows + size, q.q = q.dout_rows + size;
    q.dout = q.q + size;
    q.dq = q.dout + size;
    q.scores = q.dq + size;
    q.gradients = q.scores + tile;
    load_queries(call, g, &q);
    memset(q.dq, 0, size * sizeof(float));

    const Grid out = b->dq ? grid_from((Grid){(char *)b->dq, F32, padded, 1}, -b->first, 0)
                           : head_of(call->data[AT_DQ], p, p->dq_stride, g->batch, g->head);
    each_pair(call, g, q.gradients + tile, b->dk, b->dv - b->dk, out, backward_pair, &q);

    panels_to_rows(q.q_rows, q.dq, g->count, width);
    for (i64 i = 0; i < g->count; i++) {
        const Line dq = line_of(out, g->row[i], width);
        EACH_VECTOR(d, width) {
            const vf x = load(q.q_rows + i * padded + d) * scale;
            put(dq, d, b->dq ? get(dq, d) + x : x);
        }
    }
}

// Writes the dk and dv of a key head, from the sums of all its parts.
static void store_key_gradients(const Call *call, i64 owner, const float *sums) {
    const Attention *p = call->plan;
    const i64 padded = round_up(p->width, LANES), size = p->keys * padded;
    for (int which = 0; which < 2; which++) {
        const Grid out = head_of(call->data[AT_DK + which], p, which ? p->dv_stride : p->dk_stride,
                                 owner / p->kv_heads, owner % p->kv_heads);
        for (i64 j = 0; j < p->keys; j++) {
            fetch_line(line_of(out, smaller(j + ROWS_AHEAD, p->keys - 1), p->width));
            EACH_VECTOR(d, p->width) {
                vf sum = {0};
                for (i64 part = 0; part < p->parts; part++)
                    sum += load(sums + (2 * part + which) * size + j * padded + d);
                put(line_of(out, j, p->width), d, sum);
            }
        }
    }
}

static void attention_backward_task(const Call *call, i64 task, const Worker *worker) {
    const Attention *p = call->plan;
    const i64 padded = round_up(p->width, LANES);
    const i64 size = p->keys * padded;
    const i64 shared = p->heads / p->kv_heads;
    // The last parts have the latest queries, which see the most keys. They go first.
    const i64 owners = p->batch * p->kv_heads, owner = task % owners, batch = owner / p->kv_heads;
    const i64 part = p->parts - 1 - task / owners;
    const i64 holders = p->parts > 1 ? owners * p->parts : call->threads;
    float *scratch = (float *)call->data[AT_SCRATCH];
    Backward b;
    b.memory = (float *)worker->memory, b.dq = NULL;
    b.dk = scratch + 2 * size * (p->parts > 1 ? owner * p->parts + part : worker->slot);
    b.dv = b.dk + size;
    if (call->data[AT_CHOSEN])
        b.dq = scratch + 2 * size * holders + worker->slot * p->range * padded;
    memset(b.dk, 0, 2 * size * sizeof(float));

    for (i64 item = part; item < shared * parts_of(p->queries, p->range); item += p->parts) {
        const i64 head = owner % p->kv_heads * shared + item % shared;
        const i64 first = b.first = item / shared * p->range;
        const i64 rows = smaller(p->range, p->queries - first);
        if (call->data[AT_DSCORES])
            memset((float *)call->data[AT_DSCORES] +
                       ((batch * p->heads + head) * p->queries + first) * p->keys,
                   0, rows * p->keys * sizeof(float));
        if (b.dq) memset(b.dq, 0, rows * padded * sizeof(float));
        find_means(call, batch, head, rows, &b);
        each_group(call, batch, head, first, first + rows, backward_group, &b);
        const Grid dq = head_of(call->data[AT_DQ], p, p->dq_stride, batch, head);
        if (b.dq)
            copy_block(grid_from(dq, first, 0), (Grid){(char *)b.dq, F32, padded, 1}, rows,
                       p->width);
    }
    if (p->parts == 1) store_key_gradients(call, owner, b.dk);
}

static void sum_parts_task(const Call *call, i64 owner, const Worker *worker) {
    const Attention *p = call->plan;
    const i64 size = p->keys * round_up(p->width, LANES);
    store_key_gradients(call, owner, (float *)call->data[AT_SCRATCH] + 2 * size * p->parts * owner);
}

static int attention_backward(Call *call) {
    const Attention *p = call->plan;
    parallel_for(call, p->batch * p->kv_heads * p->parts, attention_backward_task);
    if (p->parts > 1) parallel_for(call, p->batch * p->kv_heads, sum_parts_task);
    return 0;
}
