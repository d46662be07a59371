// Attention for a few queries, as in decoding, where lanes of queries would stay empty. Vectors run
// along the head instead. It takes the diagonal and spans, and reads no key outside them.

#define DECODE_KEYS 256

INLINE void decode_query(const Call *call, i64 batch, i64 row, i64 head, const i64 dtype) {
    const Attention *p = call->plan;
    const i64 width = p->width;
    Grid k = head_of(call->data[AT_K], p, p->k_stride, batch, kv_head_of(p, head));
    Grid v = head_of(call->data[AT_V], p, p->v_stride, batch, kv_head_of(p, head));
    k.dtype = v.dtype = dtype;
    const Line query = line_of(head_of(call->data[AT_Q], p, p->q_stride, batch, head), row, width);
    float q[MAX_HEAD], sums[MAX_HEAD], weights[DECODE_KEYS], largest = -INFINITY, total = 0;
    EACH_VECTOR(d, width)
        store(q + d, get(query, d) * (float)call->scalars[0]), store(sums + d, splat(0));
    i64 start = 0, end = p->keys;
    clip_keys(call, batch, row, &start, &end);

    for (i64 key = start; key < end; key += DECODE_KEYS) {
        const i64 count = smaller(DECODE_KEYS, end - key);
        for (i64 j = 0; j < count; j++) {
            vf dot = {0};
            EACH_VECTOR(d, width) dot += load(q + d) * get(line_of(k, key + j, width), d);
            weights[j] = lane_sum(dot);
        }
        for (i64 j = count; j % LANES; j++) weights[j] = -INFINITY;
        vf best = splat(largest), added = {0};
        EACH_VECTOR(j, count) best = greater_of(load(weights + j), best);
        const float before = largest;
        largest = lane_maximum(best);
        const float shift = largest == -INFINITY ? 0 : largest, shrink = expf(before - shift);
        EACH_VECTOR(j, count) {
            store(weights + j, exp_weight(load(weights + j) - shift));
            added += load(weights + j);
        }
        total = total * shrink + lane_sum(added);
        for (i64 first = 0; first < width;
             first += 4 * LANES) {  // four sums hide each other's latency
            vf sum[4] = {{0}};
            for (i64 j = 0; j < count; j++)
                UNROLLED(i, 4)
                    if (first + i * LANES < width)
                        sum[i] += weights[j] * get(line_of(v, key + j, width), first + i * LANES);
            UNROLLED(i, 4) {
                float *at = sums + first + i * LANES;
                if (first + i * LANES < width) store(at, load(at) * shrink + sum[i]);
            }
        }
    }
    const Line out = line_of(dense_head_of(call->data[AT_OUT], p, batch, head), row, width);
    EACH_VECTOR(d, width) put(out, d, total == 0 ? splat(0) : load(sums + d) / total);
    lse_of(call, batch, head)[row] = total == 0 ? INFINITY : largest + logf(total);
}

// A task takes `range` heads in a row, which share their keys if they are of one group.
static void attention_decode_task(const Call *call, i64 task, const Worker *worker) {
    const Attention *p = call->plan;
    EACH_OF_TASK(item, task, p->range, p->batch * p->heads)
        for (i64 row = 0; row < p->queries; row++) {
            if (p->dtype == F32)
                decode_query(call, item / p->heads, row, item % p->heads, F32);
            else if (p->dtype == BF16)
                decode_query(call, item / p->heads, row, item % p->heads, BF16);
            else
                decode_query(call, item / p->heads, row, item % p->heads, F16);
        }
}

static int attention_decode(Call *call) {
    const Attention *p = call->plan;
    parallel_for(call, parts_of(p->batch * p->heads, p->range), attention_decode_task);
    return 0;
}
