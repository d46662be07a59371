// What both passes of tiled attention share. Keys stream past a group of queries with a running
// maximum, so the score matrix never exists. Scores are held transposed, [keys, queries], with a
// query in each lane: the softmax then needs no sums across lanes, any head size fits, and the
// queries of a group may be any rows, which is all that block-sparse attention needs.

#define GROUP 256    // queries that share each loaded tile of keys
#define KEY_TILE 48  // scores and their gradients then share the first-level cache
#define MAX_HEAD 256
#define MAX_RANGE 4096

enum { AT_Q, AT_K, AT_V, AT_SPANS, AT_KEEP, AT_BIAS, AT_CHOSEN, AT_OUT, AT_LSE };

PLAN(Attention, {
    i64 batch, queries, keys, heads, kv_heads, width, dtype;
    i64 q_stride[3], k_stride[3], v_stride[3];  // along batch, token and head
    i64 span_stride[3], keep_stride[4], bias_stride[4];
    i64 diagonal;  // at least `keys` if there is none
    i64 chunk, top_k;
    i64 range;                                     // queries that a task takes at a time
    i64 parts;                                     // tasks that share a head
    i64 dq_stride[3], dk_stride[3], dv_stride[3];  // for backward
});

// Queries of one head, each with the keys [start, end) that it may see.
typedef struct {
    i64 batch, head, count;
    int has_holes;  // `keep` may hide keys inside those ranges
    int32_t row[GROUP], start[GROUP], end[GROUP];
} Group;

// The [tokens, width] matrix of one head.
INLINE Grid head_of(char *at, const Attention *p, const i64 stride[3], i64 batch, i64 head) {
    return (Grid){at + (batch * stride[0] + head * stride[2]) * width_of(p->dtype), p->dtype,
                  stride[1], 1};
}

INLINE Grid dense_head_of(char *at, const Attention *p, i64 batch, i64 head) {
    const i64 stride[] = {p->queries * p->heads * p->width, p->heads * p->width, p->width};
    return head_of(at, p, stride, batch, head);
}

INLINE i64 kv_head_of(const Attention *p, i64 head) { return head / (p->heads / p->kv_heads); }

INLINE float *lse_of(const Call *call, i64 batch, i64 head) {
    const Attention *p = call->plan;
    return (float *)call->data[AT_LSE] + (batch * p->heads + head) * p->queries;
}

// Narrows [start, end) to the keys that the diagonal and the spans let query `row` see.
INLINE void clip_keys(const Call *call, i64 batch, i64 row, i64 *start, i64 *end) {
    const Attention *p = call->plan;
    *end = smaller(*end, row + p->diagonal + 1);
    if (!call->data[AT_SPANS]) return;
    const int32_t *span =
        (int32_t *)call->data[AT_SPANS] + batch * p->span_stride[0] + row * p->span_stride[1];
    *start = larger(*start, span[0]), *end = smaller(*end, span[p->span_stride[2]]);
}

// Narrows [start, end) to the first and the last key that `keep` lets query `row` see, and returns
// whether it may hide any between them. Causal, padding and window masks hide none.
static int clip_to_kept(const Call *call, const Group *g, i64 row, i64 *start, i64 *end) {
    const i64 *s = ((const Attention *)call->plan)->keep_stride, step = sizeof(vf);
    if (s[3] != 1) return 1;
    const char *keep = call->data[AT_KEEP] + g->batch * s[0] + g->head * s[1] + row * s[2];
    i64 first = *start, stop = *end;
    while (first + step <= stop && !lane_bits((vi)load(keep + first) != 0)) first += step;
    while (first + step <= stop && !lane_bits((vi)load(keep + stop - step) != 0)) stop -= step;
    while (first < stop && !keep[first]) first++;
    while (first < stop && !keep[stop - 1]) stop--;
    *start = first, *end = stop;
    return first < stop && memchr(keep + first, 0, stop - first);
}

typedef void Visit(const Call *call, const Group *group, void *state);

// Which of the 64 chunks from `lowest` on a query sees: its own, and those that it has chosen.
INLINE uint64_t chunks_seen(const Call *call, i64 batch, i64 head, i64 row, i64 lowest) {
    const Attention *p = call->plan;
    const int32_t *chosen = (const int32_t *)call->data[AT_CHOSEN];
    if (!chosen) return 1;
    chosen += ((batch * p->queries + row) * p->heads + head) * p->top_k;
    uint64_t seen = 0;
    for (i64 rank = -1; rank < p->top_k; rank++) {
        const uint64_t place = (rank < 0 ? row / p->chunk : chosen[rank]) - lowest;
        seen |= (uint64_t)(place < 64) << place % 64;
    }
    return seen;
}

// Calls `visit` with groups of the queries [first, end) of a head. With chosen chunks, there are
// groups for each chunk of keys, of the queries that see it.
static void each_group(const Call *call, i64 batch, i64 head, i64 first, i64 end, Visit *visit,
                       void *state) {
    const Attention *p = call->plan;
    const int chosen = call->data[AT_CHOSEN] != NULL;
    const i64 chunk = chosen ? p->chunk : p->keys, last_key = smaller(p->keys, chosen ? end : 1);
    uint64_t seen[MAX_RANGE];
    Group group;
    group.batch = batch, group.head = head, group.count = 0;
    for (i64 key = 0, number = 0; key < last_key; key += chunk, number++) {
        for (i64 row = first; number % 64 == 0 && row < end; row++)
            seen[row - first] = chunks_seen(call, batch, head, row, number);
        for (i64 row = larger(first, key); row < end; row++) {
            if (!(seen[row - first] >> number % 64 & 1)) continue;
            i64 start = key, stop = smaller(key + chunk, p->keys), i = group.count++;
            clip_keys(call, batch, row, &start, &stop);
            if (i == 0) group.has_holes = 0;
            if (call->data[AT_KEEP])
                group.has_holes |= clip_to_kept(call, &group, row, &start, &stop);
            group.row[i] = (int32_t)row;
            group.start[i] = (int32_t)start;
            group.end[i] = (int32_t)larger(stop, 0);
            if (group.count == GROUP) visit(call, &group, state), group.count = 0;
        }
        if (group.count) visit(call, &group, state), group.count = 0;
    }
}

// Keys that some of the queries [first, first + count) see, and keys that all of them see.
typedef struct {
    i64 start, end, all_start, all_end;
} Reach;

static Reach reach_of(const Group *g, i64 first, i64 count) {
    Reach r = {INT32_MAX, 0, 0, INT32_MAX};
    for (i64 i = first; i < first + count; i++) {
        if (g->start[i] < g->end[i])
            r.start = smaller(r.start, g->start[i]), r.end = larger(r.end, g->end[i]);
        r.all_start = larger(r.all_start, g->start[i]), r.all_end = smaller(r.all_end, g->end[i]);
    }
    return r;
}

// The rows of a head lie too far apart for the hardware to see the next one coming.
#define ROWS_AHEAD 8
#define RESULTS_AHEAD 64  // rows of results that are fetched during each tile of keys

INLINE void fetch_line(Line line) {
    for (i64 byte = 0; byte < line.count * width_of(line.dtype); byte += 64)
        __builtin_prefetch(line.at + byte);
}

// The group's rows of `from`, times `factor`, as float [count, padded width].
static void gather_rows(float *to, Grid from, const Group *g, i64 width, float factor) {
    const i64 padded = round_up(width, LANES);
    for (i64 i = 0; i < g->count; i++) {
        const Line row = line_of(from, g->row[i], width);
        fetch_line(line_of(from, g->row[smaller(i + ROWS_AHEAD, g->count - 1)], width));
        EACH_VECTOR(d, width) store(to + i * padded + d, get(row, d) * factor);
    }
}

// Such rows as [width, TILE_COLS] panels, with a query in each lane; and back.
static void rows_to_panels(float *panels, float *rows, i64 count, i64 width) {
    Grid from = {(char *)rows, F32, 1, round_up(width, LANES)};
    pack((Panels){panels, TILE_COLS, TILE_COLS, width * TILE_COLS}, from, width, count, SINGLE,
         F32);
}

static void panels_to_rows(float *rows, float *panels, i64 count, i64 width) {
    const i64 padded = round_up(width, LANES);
    for (i64 first = 0; first < count; first += TILE_COLS) {
        Grid from = {(char *)(panels + first * width), F32, 1, TILE_COLS};
        pack(plain_rows(rows + first * padded, padded), from, smaller(TILE_COLS, count - first),
             width, SINGLE, F32);
    }
}

// Loads `count` keys or values as float [count, padded width]. Returns whether all are finite.
static int load_keys(float *to, Grid from, i64 count, i64 width) {
    const i64 padded = round_up(width, LANES);
    vi special = {0};
    for (i64 j = 0; j < count; j++) {
        const Line row = line_of(from, j, width);
        EACH_VECTOR(d, width) {
            vf x = get(row, d);
            special |= (vi)(x - x);
            store(to + j * padded + d, x);
        }
    }
    return lane_sum((vf)special) == 0;
}

// A panel of queries against a run of keys.
typedef struct {
    const Group *group;
    i64 first, queries, lanes;  // lanes is `queries` rounded up to whole vectors
    i64 key, keys;
    int ragged;  // some query's range ends among these keys
} Pair;

// Where the pair's queries lie among the panels of its group.
INLINE i64 panel_offset(const Pair *pair, i64 width) {
    return pair->first / TILE_COLS * TILE_COLS * width + pair->first % TILE_COLS;
}

INLINE int all_end_by(const int32_t *ends, i64 key) {
    int32_t latest = 0;
    UNROLLED(i, LANES) latest = ends[i] > latest ? ends[i] : latest;
    return latest <= key;
}

// Fits the pair to the keys of [key, end) that its queries see, and drops its first vectors of
// queries if they see none, as on a causal diagonal. Returns 0 if nothing is left.
static int fit_pair(const Call *call, Pair *pair, Reach reach, i64 key, i64 end) {
    const Attention *p = call->plan;
    const Group *g = pair->group;
    pair->key = larger(key, reach.start), pair->keys = smaller(end, reach.end) - pair->key;
    pair->ragged = pair->key < reach.all_start || pair->key + pair->keys > reach.all_end;
    if (pair->keys <= 0) return 0;
    while (pair->ragged && pair->lanes > LANES && all_end_by(g->end + pair->first, pair->key))
        pair->first += LANES, pair->queries -= LANES, pair->lanes -= LANES;
    if (!g->has_holes) return 1;
    const i64 *s = p->keep_stride;
    for (i64 i = pair->first; i < pair->first + pair->queries; i++) {
        const char *keep =
            call->data[AT_KEEP] + g->batch * s[0] + g->head * s[1] + g->row[i] * s[2];
        char any = 0;
        for (i64 j = pair->key; j < pair->key + pair->keys; j++) any |= keep[j * s[3]];
        if (any) return 1;
    }
    return 0;
}

// out [keys, lanes] = rows [keys, width] times a panel [width, lanes].
OUT_OF_LINE void times_panel(float *out, const float *rows, const float *panel, const Pair *pair,
                             i64 width, Ahead *ahead) {
    run_tiles_here((Tile){.depth = width,
                          .cols = pair->lanes,
                          .a = rows,
                          .a_row = round_up(width, LANES),
                          .a_step = 1,
                          .b = panel,
                          .b_step = TILE_COLS,
                          .c = out,
                          .c_row = TILE_COLS,
                          .ahead = ahead},
                   pair->keys);
}

// Adds the bias, and sets the scores that a query may not see to -inf.
static void mask_scores(const Call *call, const Pair *pair, float *scores) {
    const Attention *p = call->plan;
    const Group *g = pair->group;
    for (i64 i = 0; call->data[AT_BIAS] && i < pair->queries; i++) {
        const i64 *s = p->bias_stride;
        const float *bias = (float *)call->data[AT_BIAS] + g->batch * s[0] + g->head * s[1] +
                            g->row[pair->first + i] * s[2];
        for (i64 j = 0; j < pair->keys; j++)
            scores[j * TILE_COLS + i] += bias[(pair->key + j) * s[3]];
    }
    for (i64 i = 0; g->has_holes && i < pair->queries; i++) {
        const i64 *s = p->keep_stride;
        const char *keep =
            call->data[AT_KEEP] + g->batch * s[0] + g->head * s[1] + g->row[pair->first + i] * s[2];
        for (i64 j = 0; j < pair->keys; j++) {
            // A table, not a branch: a mask may be random.
            const float choices[] = {-INFINITY, scores[j * TILE_COLS + i]};
            scores[j * TILE_COLS + i] = choices[keep[(pair->key + j) * s[3]] != 0];
        }
    }
    EACH_VECTOR(i, pair->ragged ? pair->queries : 0) {
        const vi start = (vi)get(row_of(g->start + pair->first, I32, 0, pair->queries), i);
        const vi end = (vi)get(row_of(g->end + pair->first, I32, 0, pair->queries), i);
        for (int32_t j = 0, key = (int32_t)pair->key; j < pair->keys; j++, key++) {
            float *at = scores + j * TILE_COLS + i;
            store(at, pick((start <= key) & (end > key), load(at), splat(-INFINITY)));
        }
    }
}

// sums [width, lanes] = sums * scale + rows^T weights, for rows [keys, width]. If the rows hold NaN
// or infinity, a weight of 0 has to drop its row outright.
OUT_OF_LINE void add_weighted_rows(float *sums, const float *scale, const float *rows, int finite,
                                   const float *weights, const Pair *pair, i64 width) {
    const i64 padded = round_up(width, LANES);
    if (finite)
        return run_tiles_here((Tile){.depth = pair->keys,
                                     .cols = pair->lanes,
                                     .a = rows,
                                     .a_row = 1,
                                     .a_step = padded,
                                     .b = weights,
                                     .b_step = TILE_COLS,
                                     .c = sums,
                                     .c_row = TILE_COLS,
                                     .add = sums,
                                     .add_row = TILE_COLS,
                                     .scale = scale},
                              width);
    for (i64 d = 0; d < width; d++)
        EACH_VECTOR(i, pair->lanes) {
            vf sum = load(sums + d * TILE_COLS + i) * (scale ? load(scale + i) : splat(1));
            for (i64 j = 0; j < pair->keys; j++) {
                vf weight = load(weights + j * TILE_COLS + i);
                sum += weight * pick(weight == 0.0f, splat(0), splat(rows[j * padded + d]));
            }
            store(sums + d * TILE_COLS + i, sum);
        }
}

// The tile of keys and values that is loaded, each as float [KEY_TILE, padded width].
typedef struct {
    const float *k, *v;  // at the first key of the pair
    int k_finite, v_finite;
    Ahead *ahead;  // has the next tile
} Keys;

typedef void Meet(const Call *call, const Pair *pair, const Keys *keys, void *state);

INLINE Pair pair_of(const Group *g, i64 first) {
    const i64 queries = smaller(TILE_COLS, g->count - first);
    return (Pair){g, first, queries, round_up(queries, LANES)};
}

// Streams the keys that a group sees through `memory`, and calls `meet` for each panel of queries
// and tile of keys that have anything to do with each other. `sums` are the float [keys, padded
// width] arrays, `sums_apart` floats apart, that `meet` adds to; or null. The group's rows of
// `results` are fetched meanwhile.
INLINE void each_pair(const Call *call, const Group *g, float *memory, const float *sums,
                      i64 sums_apart, Grid results, Meet *meet, void *state) {
    const Attention *p = call->plan;
    const i64 width = p->width, padded = round_up(width, LANES), head = kv_head_of(p, g->head);
    const Grid k = head_of(call->data[AT_K], p, p->k_stride, g->batch, head);
    const Grid v = head_of(call->data[AT_V], p, p->v_stride, g->batch, head);
    Reach reach[GROUP / TILE_COLS], all = reach_of(g, 0, g->count);
    for (i64 first = 0; first < g->count; first += TILE_COLS)
        reach[first / TILE_COLS] = reach_of(g, first, pair_of(g, first).queries);
    Ahead ahead;
    Keys keys = {.ahead = &ahead};
    // Tiles count from key 0 or a chunk's start, so a query's bits do not depend on its group.
    const i64 origin = call->data[AT_CHOSEN] ? all.start : 0;
    for (i64 key = all.start, end, due = 0; key < all.end; key = end, due += RESULTS_AHEAD) {
        end = smaller(key + KEY_TILE - (key - origin) % KEY_TILE, all.end);
        const i64 next = smaller(KEY_TILE, all.end - end);
        keys.k_finite = load_keys(memory, grid_from(k, key, 0), end - key, width);
        keys.v_finite =
            load_keys(memory + KEY_TILE * padded, grid_from(v, key, 0), end - key, width);
        ahead.next = ahead.count = 0;
        want(&ahead, grid_from(k, end, 0), next, width);
        want(&ahead, grid_from(v, end, 0), next, width);
        if (sums)
            want(&ahead, (Grid){(char *)(sums + end * padded), F32, sums_apart, 1}, 2,
                 next * padded);
        for (i64 i = due; i < smaller(due + RESULTS_AHEAD, g->count); i++)
            want(&ahead, grid_from(results, g->row[i], 0), 1, width);
        for (i64 first = 0; first < g->count; first += TILE_COLS) {
            Pair pair = pair_of(g, first);
            if (!fit_pair(call, &pair, reach[first / TILE_COLS], key, end)) continue;
            keys.k = memory + (pair.key - key) * padded, keys.v = keys.k + KEY_TILE * padded;
            meet(call, &pair, &keys, state);
        }
    }
}
