// A convolution as a product whose rows are windows, whose depth is taps x channels and whose
// columns are output channels. As in gemm.c, a task packs its own weights, a pass of channels at a
// time, and strips of TILE_ROWS windows go by them. The patches of one strip are all that is ever
// unfolded.

#define MAX_TAPS 1024

// How a band is computed.
enum { GATHERED, IN_PLACE, DEPTHWISE, WINOGRAD, NARROW };

// x, weight, extras... -> outputs. Channels count within a group, except with DEPTHWISE, which is
// one group whose depth is a single channel. With NARROW, a block is several whole groups.
PLAN(Conv, {
    i64 method, transposed, batch, groups, in_channels, out_channels;
    Axis axis[2];
    i64 x_dtype, weight_dtype, operands;
    i64 row_blocks, block_n, block_k, band_rows, prefetch;
    // The sums become relu((sums + bias) * scale + shift + addend). These are the positions of
    // float32 extras, or -1; the addend is like the output, and the others are vectors.
    i64 bias, scale, shift, addend, relu;
    i64 direct;        // that is the only output, so it goes straight there
    Program epilogue;  // over [pixels, channels], for the rest
});

typedef struct {
    const Call *call;
    Image image;
    i64 height, width;   // of the phase, in the units that rows count
    i64 top, rows;       // of the task's block
    i64 col, cols;       // among all the output channels
    i64 channel, count;  // of this pass, among all the input channels
    int is_first, is_last;
    const float *panels;  // [panel][tap][count][TILE_COLS]
    i64 panel_stride, sums_stride;
    const float *zeros;  // for each input channel of the pass, with DEPTHWISE or NARROW
    float *sums;         // of the whole block, if there are several passes
    Grid grids[MAX_REGISTERS];
} ConvPass;

// A thread's own memory. The planner's block sizes keep all of it within the workspace.
typedef struct {
    Register *regs;
    float *patches, *strip, *products, *panels, *sums;
} ConvWorkspace;

#define PATCH_FLOATS (TILE_ROWS * 4096)
#define STRIP_FLOATS (4 * TILE_ROWS * BLOCK)
#define PANEL_FLOATS (160 * 1024)

INLINE const float *extra_at(const ConvPass *p, i64 position, i64 offset) {
    return position < 0 ? NULL : (const float *)p->call->data[position] + offset + p->col;
}

INLINE void finish_rows(const ConvPass *p, float *sums, i64 pixel, i64 rows, const int whole) {
    const Conv *c = p->call->plan;
    const i64 channels = c->groups * c->out_channels, step = p->image.x.step * channels;
    const i64 cols = p->cols, stride = p->sums_stride, out_row = c->direct ? step : stride;
    const float *bias = extra_at(p, c->bias, 0), *scale = extra_at(p, c->scale, 0);
    const float *shift = extra_at(p, c->shift, 0);
    const float *addend = extra_at(p, c->addend, pixel * channels);
    float *out = c->direct ? (float *)p->grids[c->epilogue.inputs].at + pixel * channels : sums;
    const int relu = c->relu;
#define READ(row) (whole ? load((row) + i) : get(row_of(row, F32, 0, cols), i))
    for (i64 r = 0; r < rows; r++, sums += stride, out += out_row)
        EACH_VECTOR(i, cols) {
            vf x = load(sums + i);
            if (bias) x += READ(bias);
            if (scale) x *= READ(scale);
            if (shift) x += READ(shift);
            if (addend) x += READ(addend + r * step);
            if (relu) x = rectified(x);
            whole ? store(out + i, x) : put(row_of(out, F32, 0, cols), i, x);
        }
#undef READ
}

// Finishes `rows` rows of sums, which belong to `pixel` and the pixels a step apart after it.
static void finish_sums(const ConvPass *p, const ConvWorkspace *w, float *sums, i64 pixel,
                        i64 rows) {
    const Conv *c = p->call->plan;
    if (p->cols % LANES == 0)
        finish_rows(p, sums, pixel, rows, 1);
    else
        finish_rows(p, sums, pixel, rows, 0);
    if (c->direct) return;
    Block block;
    block.cols = p->cols;
    for (i64 i = 1; i < c->epilogue.inputs + c->epilogue.outputs; i++) {
        block.grids[i] = grid_from(p->grids[i], pixel, 0);
        block.grids[i].row_stride *= p->image.x.step;
    }
    const Grid strip = {(char *)sums, F32, p->sums_stride, 1};
    run_epilogue(&c->epilogue, w->regs, &block, strip, 0, rows);
}

// Queues what `finish_sums` will touch.
INLINE void want_outputs(Ahead *ahead, const ConvPass *p, i64 pixel, i64 rows) {
    const Conv *c = p->call->plan;
    const i64 channels = c->groups * c->out_channels, step = p->image.x.step;
    const Grid addend = {(char *)extra_at(p, c->addend, pixel * channels), F32, step * channels, 1};
    if (addend.at) want(ahead, addend, rows, p->cols);
    for (i64 i = 1; i < c->epilogue.inputs + c->epilogue.outputs; i++) {
        Grid grid = grid_from(p->grids[i], pixel, 0);
        grid.row_stride *= step;
        if (grid.at != addend.at) want(ahead, grid, rows, p->cols);
    }
}

// How many of the next `most` outputs from `at` on are evenly spaced in memory.
INLINE i64 even_run(const ConvPass *p, Place at, i64 most) {
    return p->image.x.step * p->image.y.step == 1 ? most : smaller(most, p->width - at.x);
}

// For pixels that cannot be loaded as they are.
static void depthwise_window(float *sums, const ConvPass *p, Place at) {
    const Image *im = &p->image;
    const Taps y = taps_of(&im->y, at.y), x = taps_of(&im->x, at.x);
    const i64 across = im->x.gap * im->channels;
    EACH_VECTOR(col, p->cols) {
        const float *panel = p->panels + col / TILE_COLS * p->panel_stride + col % TILE_COLS;
        vf sum = {0};
        for (i64 u = y.begin; u < y.end; u++) {
            const i64 row = input_element(im, at.item, y.start + u * im->y.gap, x.start);
            const float *weights = panel + u * im->x.taps * TILE_COLS;
            for (i64 t = x.begin; t < x.end; t++)
                sum += fetch(&im->source, row + t * across + p->col + col, 0) *
                       load(weights + t * TILE_COLS);
        }
        store(sums + col, sum);
    }
}

#include "conv_narrow.c"

// The products of one strip with every panel. Without `windows`, the tile reads its own A.
INLINE void run_conv_strip(const Tile *tile, const ConvPass *p, const Windows *windows, i64 rows) {
    if (!windows) return run_strip(tile, p->panel_stride, rows, 0);
    Tile panel = *tile;
    for (i64 col = 0; col < tile->cols; col += TILE_COLS, move_across(&panel, 1, p->panel_stride)) {
        panel.cols = smaller(TILE_COLS, tile->cols - col);
        run_depthwise_tile(&panel, &p->image, windows, col, rows);
    }
}

INLINE void run_panels(Tile *tile, const ConvPass *p, const float *panels, float *sums, i64 rows,
                       int adds, const Windows *windows) {
    tile->cols = round_up(p->cols, LANES);
    tile->b = panels, tile->c = sums, tile->add = adds ? sums : NULL;
    run_conv_strip(tile, p, windows, rows);
}

// Whether the tiles can finish their sums in registers, and store them where they belong.
INLINE int tiles_finish(const ConvPass *p) {
    const Conv *c = p->call->plan;
    return c->direct && c->method != NARROW && !p->sums && p->cols % LANES == 0 &&
           (c->bias < 0 || (c->scale < 0 && c->shift < 0)) &&
           p->image.x.step * p->image.y.step == 1;
}

INLINE void run_finishing_panels(Tile *tile, const ConvPass *p, i64 pixel, i64 rows,
                                 const Windows *windows) {
    const Conv *c = p->call->plan;
    const i64 channels = tile->c_row = tile->add_row = c->groups * c->out_channels;
    tile->relu = c->relu, tile->b = p->panels, tile->cols = p->cols;
    tile->gain = extra_at(p, c->scale, 0);
    tile->bias = extra_at(p, larger(c->bias, c->shift), 0);
    tile->add = extra_at(p, c->addend, pixel * channels);
    tile->c = (float *)p->grids[c->epilogue.inputs].at + pixel * channels;
    run_conv_strip(tile, p, windows, rows);
}

// Whether whole vectors can be loaded from all that the rows before `end` see.
INLINE int band_is_plain(const ConvPass *p, i64 end) {
    const Image *im = &p->image;
    const Place last = place_of(p->top + end - 1, p->height, p->width);
    if (p->cols % LANES == 0) return is_plain(&im->source, -LANES);
    const i64 y = im->y.offset + last.y * im->y.stride + (im->y.taps - 1) * im->y.gap;
    return is_plain(&im->source, input_element(im, last.item, larger(y + 1, 0), 0));
}

static void conv_band(const void *pass, i64 band, const void *own) {
    const ConvPass *p = pass;
    const ConvWorkspace *w = own;
    const Conv *c = p->call->plan;
    const Image *im = &p->image;
    const i64 depth = im->y.taps * im->x.taps * p->count, stride = p->sums_stride;
    const i64 top = band * c->band_rows, bottom = smaller(top + c->band_rows, p->rows);
    Ahead ahead;
    // One vector more than needed, so that the rows of a strip do not share cache sets.
    Tile tile = {.depth = depth,
                 .a = w->patches,
                 .a_row = round_up(depth, LANES) + LANES,
                 .a_step = 1,
                 .b_step = TILE_COLS,
                 .c_row = stride,
                 .add_row = stride,
                 .ahead = c->prefetch ? &ahead : NULL};
    const int is_direct = c->method == DEPTHWISE || c->method == NARROW;
    const int is_slow = c->method == DEPTHWISE && !band_is_plain(p, bottom);
    const int in_tiles = tiles_finish(p) && !is_slow;
    const int may_slide = im->x.taps == 3 && im->x.stride == 1 && im->x.gap == 1;
    Windows found = {(TapPixels *)w->patches}, *windows = is_direct ? &found : NULL;
    Place next = place_of(p->top + top, p->height, p->width);
    for (i64 row = top; row < bottom; row += TILE_ROWS) {
        const i64 rows = smaller(TILE_ROWS, bottom - row);
        float *sums = p->sums ? p->sums + row * stride : w->strip;
        Place places[TILE_ROWS];
        const int in_one_row = rows == TILE_ROWS && next.x + TILE_ROWS <= p->width;
        const int gathered = c->method == GATHERED && in_one_row &&
                             gather_strip(w->patches, tile.a_row, im, next, p->count);
        for (i64 r = 0; r < rows; r++) {
            places[r] = next;
            if (c->method == GATHERED && !gathered)
                gather_patch(w->patches + r * tile.a_row, im, &next, p->channel, p->count);
            else if (is_slow)
                depthwise_window(sums + r * stride, p, next);
            advance(&next, 1, p->height, p->width);
        }
        found.slide = may_slide && in_one_row;
        if (is_direct) find_pixels(found.table, p, places, rows, p->channel);
        if (c->method == IN_PLACE) {
            tile.a_row = im->channels;
            tile.a = (const float *)im->source.all.at + (p->top + row) * tile.a_row + p->channel;
        }
        if (c->prefetch && !is_direct) {
            ahead.next = ahead.count = 0;
            if (in_tiles) want_outputs(&ahead, p, p->top + row + rows, TILE_ROWS);
            for (i64 r = 0, run; !in_tiles && p->is_last && r < rows; r += run)
                want_outputs(&ahead, p, output_pixel(im, places[r]),
                             run = even_run(p, places[r], rows - r));
            if (c->method == IN_PLACE)
                want(&ahead, (Grid){(char *)(tile.a + rows * tile.a_row), F32, tile.a_row, 1},
                     TILE_ROWS, depth);
            else
                want_pixels(&ahead, im, next, TILE_ROWS, 1, p->channel, p->count);
            spread_fetches(&tile, parts_of(p->cols, TILE_COLS));
        }
        if (in_tiles) {
            run_finishing_panels(&tile, p, p->top + row, rows, windows);
            continue;
        }
        if (c->method == NARROW)
            narrow_sums(sums, stride, p, found.table);
        else if (!is_slow)
            run_panels(&tile, p, p->panels, sums, rows, !p->is_first, windows);
        for (i64 r = 0, run; p->is_last && r < rows; r += run)
            finish_sums(p, w, sums + r * stride, output_pixel(im, places[r]),
                        run = even_run(p, places[r], rows - r));
    }
}

#include "conv_winograd.c"

// Packs the weights of a pass. `first` is that of its first column and channel.
static void pack_filters(float *panels, const ConvPass *p, const Source *weight, i64 first) {
    const Conv *c = p->call->plan;
    const Walk *y = &p->image.y, *x = &p->image.x;
    const i64 taps = c->axis[0].kernel * c->axis[1].kernel, count = p->count;
    i64 row_of_tap[MAX_TAPS];  // in a panel, or -1 if the phase does not use the tap
    for (i64 t = 0; t < taps; t++) row_of_tap[t] = -1;
    for (i64 u = 0; u < y->taps; u++)
        for (i64 v = 0; v < x->taps; v++)
            row_of_tap[(y->tap + u * y->tap_step) * c->axis[1].kernel + x->tap + v * x->tap_step] =
                (u * x->taps + v) * count;
    // A column's weights lie in `runs` runs, each of whole channels.
    const i64 runs = c->transposed ? count : 1, length = count * taps / runs;
    const i64 col_step = c->transposed ? taps : c->in_channels * taps;
    if (taps == 1 && x->taps * y->taps == 1) {
        const Grid all = {weight->all.at, weight->all.dtype, c->transposed ? c->out_channels : 1,
                          col_step};
        const Grid from = {all.at + first * width_of(all.dtype), all.dtype, all.row_stride,
                           col_step};
        return pack((Panels){panels, TILE_COLS, TILE_COLS, p->panel_stride}, from, count, p->cols,
                    SINGLE, c->operands);
    }
    for (i64 run = 0; run < runs; run++, first += c->out_channels * taps)
        EACH_VECTOR(col, p->cols) {
            float *to = panels + col / TILE_COLS * p->panel_stride + col % TILE_COLS;
            i64 channel = run, tap = 0;
            EACH_VECTOR(at, length) {
                vf square[LANES];
                load_square(square, weight, first + col * col_step + at, col_step,
                            smaller(LANES, p->cols - col));
                UNROLLED(i, LANES) {
                    if (at + i < length && row_of_tap[tap] >= 0)
                        store(to + (row_of_tap[tap] + channel) * TILE_COLS, square[i]);
                    if (++tap == taps) tap = 0, channel++;
                }
            }
        }
}

INLINE i64 conv_phases(const Conv *c) {
    return c->transposed ? phases_of(&c->axis[0]) * phases_of(&c->axis[1]) : 1;
}

// The columns that are cut into blocks: those of a group, or with NARROW, of all the groups.
INLINE i64 all_columns(const Conv *c) {
    return c->method == NARROW ? c->groups * c->out_channels : c->out_channels;
}

INLINE i64 separate_groups(const Conv *c) { return c->method == NARROW ? 1 : c->groups; }

// Fills in what is the same for every pass of `task`, and returns its group.
static i64 find_conv_block(const Call *call, i64 task, ConvPass *p) {
    const Conv *c = call->plan;
    const i64 across = parts_of(all_columns(c), c->block_n), col = task % across * c->block_n;
    const i64 block = task / across % c->row_blocks, rest = task / across / c->row_blocks;
    const i64 group = rest % separate_groups(c), phase = rest / separate_groups(c);
    const i64 wide = phases_of(&c->axis[1]);
    Image *im = &p->image;
    im->y = c->transposed ? backward_walk(&c->axis[0], phase / wide) : forward_walk(&c->axis[0]);
    im->x = c->transposed ? backward_walk(&c->axis[1], phase % wide) : forward_walk(&c->axis[1]);
    im->channels = c->method == DEPTHWISE ? c->out_channels : c->groups * c->in_channels;
    im->source =
        source_of(call->data[0], c->x_dtype, input_element(im, c->batch, 0, 0), c->operands);
    const i64 scale = c->method == WINOGRAD ? 2 : 1;
    p->call = call, p->height = parts_of(im->y.count, scale),
    p->width = parts_of(im->x.count, scale);
    const i64 rows = c->batch * p->height * p->width;
    const i64 each = round_up(parts_of(rows, c->row_blocks), TILE_ROWS);
    p->top = block * each, p->rows = smaller(each, rows - p->top);
    p->col = group * c->out_channels + col, p->cols = smaller(c->block_n, all_columns(c) - col);
    p->sums_stride = round_up(p->cols, TILE_COLS) + (c->method == NARROW) * LANES;
    locate(&c->epilogue, call->data, NULL, 0, 0, p->grids);
    for (i64 i = 1; i < c->epilogue.inputs + c->epilogue.outputs; i++)
        p->grids[i] = grid_from(p->grids[i], 0, p->col);
    return group;
}

static void conv_task(const Call *call, i64 task, const Worker *worker) {
    SharedCall *shared = (SharedCall *)call;
    const Conv *c = call->plan;
    Band *const band = c->method == WINOGRAD ? winograd_band : conv_band;
    ConvWorkspace w = {(Register *)worker->memory};
    w.patches = w.regs[c->epilogue.registers], w.strip = w.patches + PATCH_FLOATS;
    w.products = w.strip + STRIP_FLOATS, w.panels = w.products + 4 * STRIP_FLOATS;
    w.sums = w.panels + PANEL_FLOATS;
    set_constants(&c->epilogue, call->scalars, w.regs, BLOCK);
    if (task >= shared->tasks) return help(shared, worker->slot, band, &w);

    ConvPass p;
    const i64 group = find_conv_block(call, task, &p), col = p.col - group * c->out_channels;
    if (p.rows <= 0) return;
    const i64 taps = c->axis[0].kernel * c->axis[1].kernel;
    const i64 filters = c->in_channels * c->out_channels * taps;
    const Source weight =
        source_of(call->data[1], c->weight_dtype, c->groups * filters, c->operands);
    const i64 used = c->method == WINOGRAD ? 16 : p.image.y.taps * p.image.x.taps;
    const i64 channels = used ? c->in_channels : 1;  // a phase that meets no tap is all zeros
    p.panels = w.panels, p.sums = channels > c->block_k ? w.sums : NULL;
    // These two methods have one pass, over the input channels of the block's own groups.
    const i64 each = c->method == NARROW ? c->out_channels : 1;
    const int is_direct = c->method == DEPTHWISE || c->method == NARROW;
    if (is_direct) zeros_to(w.products, p.cols / each * c->in_channels), p.zeros = w.products;
    announce(&shared->offers[worker->slot], &p);
    for (i64 first = 0; first < channels; first += c->block_k) {
        p.channel = (is_direct ? col / each : group) * c->in_channels + first;
        p.count = smaller(c->block_k, channels - first);
        p.is_first = first == 0, p.is_last = first + p.count == channels;
        p.panel_stride = used * p.count * TILE_COLS;
        const i64 at = c->transposed ? first * c->out_channels + col : col * c->in_channels + first;
        if (c->method == NARROW)
            pack_narrow_filters(w.panels, &p, &weight);
        else if (used)
            pack_filters(w.panels, &p, &weight, group * filters + at * taps);
        if (c->method == WINOGRAD) transform_filters(w.panels, &p);
        run_bands(&shared->offers[worker->slot], parts_of(p.rows, c->band_rows), p.is_last, band,
                  &w);
    }
}

static int conv(Call *call) {
    const Conv *c = call->plan;
    const i64 blocks = c->row_blocks * parts_of(all_columns(c), c->block_n);
    return run_shared(call, conv_phases(c) * separate_groups(c) * blocks, c->prefetch, conv_task);
}
