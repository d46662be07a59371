// Convolutions whose groups are too narrow to pay for unfolding. A strip reads its pixels where
// they lie, through a table of addresses that serves every group.

typedef const float *TapPixels[TILE_ROWS];  // what one tap meets in each window of a strip

// The windows of a strip.
typedef struct {
    TapPixels *table;
    int slide;  // they are three adjacent taps wide, and each is one pixel on from the last
} Windows;

// Points `table` at `channel` of the pixels that the windows see, and at zeros for the padding.
static void find_pixels(TapPixels *table, const ConvPass *p, const Place *places, i64 rows,
                        i64 channel) {
    const Image *im = &p->image;
    const i64 across = im->x.gap * im->channels, down = im->y.gap * im->x.inputs * im->channels;
    const i64 high = im->y.taps, wide = im->x.taps;
    const float *const all = (const float *)im->source.all.at + channel, *const zeros = p->zeros;
    const Taps y = taps_of(&im->y, places->y), x = taps_of(&im->x, places->x);
    if (y.end - y.begin == high && x.begin == 0 && places->x + TILE_ROWS <= p->width &&
        taps_of(&im->x, places->x + TILE_ROWS - 1).end == wide) {  // most strips meet no edge
        const float *corner = all + input_element(im, places->item, y.start, x.start);
        const i64 step = im->x.stride * im->channels;
        for (i64 u = 0; u < high; u++)
            for (i64 t = 0; t < wide; t++, table++)
                UNROLLED(r, TILE_ROWS) (*table)[r] = corner + u * down + t * across + r * step;
        return;
    }
    for (i64 r = 0; r < TILE_ROWS; r++) {
        const Place *at = places + smaller(r, rows - 1);
        const Taps y = taps_of(&im->y, at->y), x = taps_of(&im->x, at->x);
        const i64 corner = input_element(im, at->item, y.start, x.start);
        if ((y.end - y.begin) * (x.end - x.begin) < high * wide)
            for (i64 tap = 0; tap < high * wide; tap++) table[tap][r] = zeros;
        for (i64 u = y.begin; u < y.end; u++)
            for (i64 t = x.begin; t < x.end; t++)
                table[u * wide + t][r] = all + corner + u * down + t * across;
    }
}

// A tile in which each column has its own input channel, from `col` on.
INLINE void depthwise_tile(const Tile *t, TapPixels *table, i64 first_row, i64 col, const int rows,
                           const int vectors) {
    vf sum[TILE_ROWS][TILE_VECTORS];
    UNROLLED(r, rows)
        UNROLLED(v, vectors) sum[r][v] = (vf){0};
    const float *weights = t->b;
    for (TapPixels *end = table + t->depth; table < end; table++, weights += TILE_COLS)
        UNROLLED(v, vectors) {
            const vf weight = held(load(weights + v * LANES));
            UNROLLED(r, rows) sum[r][v] += load((*table)[first_row + r] + col + v * LANES) * weight;
        }
    finish_tile(t, sum, rows, vectors);
}

// The same for a whole tile of windows that slide, where one load serves three taps.
INLINE void sliding_tile(const Tile *t, TapPixels *table, i64 col) {
    vf sum[TILE_ROWS][TILE_VECTORS];
    UNROLLED(r, TILE_ROWS)
        UNROLLED(v, TILE_VECTORS) sum[r][v] = (vf){0};
    const float *weights = t->b;
    for (TapPixels *end = table + t->depth; table < end; table += 3, weights += 3 * TILE_COLS)
        UNROLLED(v, TILE_VECTORS) {
            vf weight[3];
            UNROLLED(tap, 3) weight[tap] = held(load(weights + tap * TILE_COLS + v * LANES));
            UNROLLED(x, TILE_ROWS + 2) {
                const float *at = x < TILE_ROWS ? table[0][x] : table[2][x - 2];
                const vf pixel = held(load(at + col + v * LANES));
                // The pixels are too many streams for the hardware to follow.
                if (v * LANES % 16 == 0)
                    __builtin_prefetch(at + col + v * LANES + larger(TILE_COLS, 32));
                UNROLLED(tap, 3)
                    if (x >= tap && x - tap < TILE_ROWS)
                        sum[x - tap][v] = multiply_add(sum[x - tap][v], pixel, weight[tap], 0);
            }
        }
    finish_tile(t, sum, TILE_ROWS, TILE_VECTORS);
}

INLINE void prefetch_tile_row(const float *at) {
    UNROLLED(line, (TILE_COLS + 15) / 16) __builtin_prefetch(at + 16 * line, 0, 2);
}

// Asks for what the same tile of the next strip will be the first to touch.
INLINE void prefetch_next_strip(const Tile *t, const Image *im, TapPixels *table, i64 col) {
    const i64 high = im->y.taps, wide = im->x.taps, on = TILE_ROWS * im->x.stride * im->channels;
    for (i64 u = larger(high - im->y.stride, 0); u < high; u++)
        for (i64 v = larger(wide - im->x.stride, 0); v < wide; v++)
            UNROLLED(r, TILE_ROWS) prefetch_tile_row(table[u * wide + v][r] + col + on);
    UNROLLED(r, TILE_ROWS) prefetch_tile_row(t->c + (TILE_ROWS + r) * t->c_row);
}

static void run_depthwise_tile(const Tile *t, const Image *im, const Windows *windows, i64 col,
                               i64 rows) {
    TapPixels *table = windows->table;
    if (t->ahead) prefetch_next_strip(t, im, table, col);
    if (rows == TILE_ROWS && t->cols == TILE_COLS)
        return windows->slide ? sliding_tile(t, table, col)
                              : depthwise_tile(t, table, 0, col, TILE_ROWS, TILE_VECTORS);
    EACH_VECTOR(i, t->cols)
        for (i64 r = 0, now = rows == TILE_ROWS ? rows : 1; r < rows; r += now) {
            Tile part = *t;
            part.cols = LANES, part.b += i, part.c += r * t->c_row + i;
            if (t->gain) part.gain += i;
            if (t->bias) part.bias += i;
            if (t->add) part.add += r * t->add_row + i;
            if (now == TILE_ROWS)
                depthwise_tile(&part, table, 0, col + i, TILE_ROWS, 1);
            else
                depthwise_tile(&part, table, r, col + i, 1, 1);
        }
}

// The sums of a whole strip for all the groups of a pass. A group's last vector may spill over into
// the next group's columns, which are written later, or into the room at the end of a row.
static void narrow_sums(float *sums, i64 stride, const ConvPass *p, TapPixels *table) {
    const Conv *c = p->call->plan;
    const i64 taps = p->image.y.taps * p->image.x.taps, count = c->in_channels;
    const i64 each = c->out_channels;
    const float *weights = p->panels;
    for (i64 col = 0, channel = 0; col < p->cols; col += each, channel += count)
        EACH_VECTOR(i, each) {
            vf sum[TILE_ROWS] = {0};
            for (i64 tap = 0; tap < taps; tap++)
                _Pragma("GCC unroll 2") for (i64 j = channel; j < channel + count; j++) {
                    const vf weight = load(weights);
                    UNROLLED(r, TILE_ROWS) sum[r] += weight * table[tap][r][j];
                    weights += LANES;
                }
            UNROLLED(r, TILE_ROWS) store(sums + r * stride + col + i, sum[r]);
        }
}

// Packs the weights of a pass as [group][vector][tap][in_channels][LANES].
static void pack_narrow_filters(float *to, const ConvPass *p, const Source *weight) {
    const Conv *c = p->call->plan;
    const Walk *y = &p->image.y, *x = &p->image.x;
    const i64 taps = c->axis[0].kernel * c->axis[1].kernel, each = c->out_channels;
    const i64 col_step = c->transposed ? taps : c->in_channels * taps;
    const i64 channel_step = c->transposed ? each * taps : taps, dtype = weight->all.dtype;
    for (i64 col = p->col; col < p->col + p->cols; col += each)
        EACH_VECTOR(i, each)
            for (i64 u = 0; u < y->taps; u++)
                for (i64 t = 0; t < x->taps; t++) {
                    const i64 tap =
                        (y->tap + u * y->tap_step) * c->axis[1].kernel + x->tap + t * x->tap_step;
                    i64 at = col * c->in_channels * taps + i * col_step + tap;
                    for (i64 j = 0; j < c->in_channels; j++, at += channel_step, to += LANES)
                        store(to, load_slowly(weight->all.at + at * width_of(dtype), dtype,
                                              col_step, smaller(LANES, each - i)));
                }
}
