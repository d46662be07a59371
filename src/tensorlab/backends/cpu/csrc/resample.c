// Resamples images [batch, height, width, channels]. Along each axis, a new pixel is a weighted sum
// of old ones over a divisor. A task takes a band of new rows, each of which it first sums from the
// old rows and then resamples along its width.

// An old pixel's part in a new one. A weight or a divisor is the bits of a double.
typedef struct {
    i64 pixel, weight;
} Share;

// A new pixel, and the range of its shares.
typedef struct {
    i64 first, end, divisor;
} Blend;

// After it come a Blend for each new row and for each new column, and then all the shares.
PLAN(Resample, {
    i64 batch, channels, old[2], new[2], dtype;
    i64 channel_stride;  // x is dense with its channels last if this is 1, and else with them first
    i64 band_rows, task_bands;
});

INLINE float float_in(i64 bits) { return (float)((Wide){.whole = bits}).real; }

// to[i] = the blend of from[pixel * pitch + i], for whole vectors up to `count`.
INLINE void blend(float *to, const float *from, i64 pitch, const Blend *b, const Share *shares,
                  i64 count) {
    const Share *first = shares + b->first, *end = shares + b->end;
    const float divisor = float_in(b->divisor);
    i64 i = 0;
#define BLEND(vectors)                                                                   \
    for (; i + (vectors - 1) * LANES < count; i += vectors * LANES) {                    \
        vf sums[vectors];                                                                \
        UNROLLED(k, vectors) sums[k] = splat(first == end ? 0.0f : -0.0f);               \
        for (const Share *s = first; s < end; s++) {                                     \
            const float *at = from + s->pixel * pitch + i, weight = float_in(s->weight); \
            UNROLLED(k, vectors) sums[k] += load(at + k * LANES) * weight;               \
        }                                                                                \
        if (divisor != 1)                                                                \
            UNROLLED(k, vectors) sums[k] /= divisor;                                     \
        UNROLLED(k, vectors) store(to + i + k * LANES, sums[k]);                         \
    }
    BLEND(4);
    BLEND(2);
    BLEND(1);
#undef BLEND
}

// Moves channels last, LANES planes at a time. The processor does not foresee so many short
// streams, so the next planes are asked for, one after the other, at the pace that these are read.
static void interleave_planes(float *to, const float *x, i64 stride, i64 channels, i64 count) {
    EACH_FULL_VECTOR(c, channels) {
        const float *plane = x + (c + LANES) * stride;
        i64 ahead = 0;
        EACH_FULL_VECTOR(i, count) {
            UNROLLED(k, LANES * LANES / 16) {
                __builtin_prefetch(plane + ahead);
                if ((ahead += 16) >= count) plane += stride, ahead = 0;
            }
            vf square[LANES];
            UNROLLED(k, LANES) square[k] = load(x + (c + k) * stride + i);
            transpose(square);
            UNROLLED(k, LANES) store(to + (i + k) * channels + c, square[k]);
        }
    }
}

// `count` pixels of an item from `first` on, as floats with their channels last. They are copied to
// `room` unless they can be read in whole vectors where they lie.
static const float *pixels_as_floats(const char *x, i64 dtype, i64 channels, i64 channel_stride,
                                     i64 first, i64 count, float *room) {
    const Grid all = {(char *)x, dtype, channel_stride == 1 ? channels : 1, channel_stride};
    const Grid pixels = grid_from(all, first, 0);
    if (dtype == F32 && channel_stride == 1 && channels % LANES == 0) return (float *)pixels.at;
    if (dtype == F32 && channel_stride != 1 && count >= LANES && channels >= LANES)
        interleave_planes(room, (const float *)pixels.at, channel_stride, channels, count);
    else
        copy_block((Grid){(char *)room, F32, channels, 1}, pixels, count, channels);
    store(room + count * channels, splat(0));
    return room;
}

// The workspace holds an old row, a new row and the band's old rows, each with a vector to spare.
static void resample_task(const Call *call, i64 task, const Worker *worker) {
    const Resample *p = call->plan;
    const Blend *rows = (const Blend *)(p + 1), *cols = rows + p->new[0];
    const Share *shares = (const Share *)(cols + p->new[1]);
    const i64 channels = p->channels, old_row = p->old[1] * channels,
              new_row = p->new[1] * channels;
    const i64 bands = parts_of(p->new[0], p->band_rows);
    const int in_place = p->dtype == F32 && channels % LANES == 0;
    float *summed = (float *)worker->memory, *results = summed + round_up(old_row, LANES) + LANES;
    float *room = results + round_up(new_row, LANES) + LANES;
    store(summed + round_up(old_row, LANES), splat(0));
    EACH_OF_TASK(band, task, p->task_bands, p->batch * bands) {
        const i64 item = band / bands, top = band % bands * p->band_rows;
        const i64 bottom = smaller(top + p->band_rows, p->new[0]);
        i64 low = p->old[0], high = 0;
        for (i64 s = rows[top].first; s < rows[bottom - 1].end; s++)
            low = smaller(low, shares[s].pixel), high = larger(high, shares[s].pixel + 1);
        low = smaller(low, high);
        const char *image = call->data[0] + item * p->old[0] * old_row * width_of(p->dtype);
        const float *x = pixels_as_floats(image, p->dtype, channels, p->channel_stride,
                                          low * p->old[1], (high - low) * p->old[1], room);
        for (i64 row = top; row < bottom; row++) {
            const Line y = row_of(call->data[1], p->dtype, item * p->new[0] + row, new_row);
            float *to = in_place ? (float *)y.at : results;
            blend(summed, x - low * old_row, old_row, rows + row, shares, old_row);
            for (i64 col = 0; col < p->new[1]; col++)
                blend(to + col * channels, summed, channels, cols + col, shares, channels);
            if (!in_place) copy_line(y, row_of(results, F32, 0, new_row));
        }
    }
}

static int resample(Call *call) {
    const Resample *p = call->plan;
    const i64 bands = p->batch * parts_of(p->new[0], p->band_rows);
    parallel_for_shares(call, parts_of(bands, p->task_bands), resample_task);
    return 0;
}
