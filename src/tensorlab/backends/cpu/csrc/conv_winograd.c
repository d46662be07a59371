// 3 x 3 filters at stride 1 by Winograd's F(2x2, 3x3): a row of the product is a square of 2 x 2
// outputs, which takes 16 products for each channel where the definition takes 36. The transforms
// only add and halve, and an output reads no pixel outside its own window.

// Turns the 9 taps of each panel into its 16 points, in place.
static void transform_filters(float *panels, const ConvPass *p) {
    const i64 step = p->count * TILE_COLS;
    for (i64 col = 0; col < p->cols; col += TILE_COLS, panels += p->panel_stride)
        for (float *row = panels; row < panels + step; row += TILE_COLS)
            EACH_VECTOR(i, smaller(TILE_COLS, p->cols - col)) {
                vf g[4][3];
                UNROLLED(x, 3) {
                    const vf top = load(row + i + x * step),
                             middle = load(row + i + (3 + x) * step);
                    const vf bottom = load(row + i + (6 + x) * step);
                    g[0][x] = top, g[3][x] = bottom;
                    g[1][x] = (top + bottom + middle) * 0.5f,
                    g[2][x] = (top + bottom - middle) * 0.5f;
                }
                UNROLLED(y, 4) {
                    float *to = row + i + 4 * y * step;
                    store(to, g[y][0]), store(to + 3 * step, g[y][2]);
                    store(to + step, (g[y][0] + g[y][2] + g[y][1]) * 0.5f);
                    store(to + 2 * step, (g[y][0] + g[y][2] - g[y][1]) * 0.5f);
                }
            }
}

#define MAX_WINOGRAD_CHANNELS 160

// The 16 points, `step` apart, of the 4 x 4 pixels under the square `at`.
INLINE void points_as(float *to, i64 step, const Image *im, Place at, i64 channel, i64 count,
                      const int plain) {
    static const float zeros[MAX_WINOGRAD_CHANNELS];
    const i64 top = im->y.offset + 2 * at.y, left = im->x.offset + 2 * at.x;
    const i64 first = input_element(im, at.item, top, left) + channel;
    i64 element[16];
    const float *pixel[16];
    UNROLLED(y, 4)
        UNROLLED(x, 4) {
            const int inside = (uint64_t)(top + y) < (uint64_t)im->y.inputs &&
                               (uint64_t)(left + x) < (uint64_t)im->x.inputs;
            const i64 e = first + (y * im->x.inputs + x) * im->channels;
            element[4 * y + x] = inside ? e : -1;
            pixel[4 * y + x] = inside && plain ? (const float *)im->source.all.at + e : zeros;
        }
    EACH_VECTOR(i, count) {
        vf d[4][4];
        UNROLLED(x, 4) {
            vf v[4];
            UNROLLED(y, 4)
                v[y] = plain || element[4 * y + x] < 0
                           ? load(pixel[4 * y + x] + i)
                           : fetch(&im->source, element[4 * y + x] + i, 0);
            d[0][x] = v[0] - v[2], d[1][x] = v[1] + v[2], d[2][x] = v[2] - v[1],
            d[3][x] = v[1] - v[3];
        }
        UNROLLED(y, 4) {
            float *row = to + 4 * y * step + i;
            store(row, d[y][0] - d[y][2]), store(row + step, d[y][1] + d[y][2]);
            store(row + 2 * step, d[y][2] - d[y][1]), store(row + 3 * step, d[y][1] - d[y][3]);
        }
    }
}

static void pixels_to_points(float *to, i64 step, const Image *im, const Place *at, i64 channel,
                             i64 count) {
    const i64 bottom = smaller(im->y.offset + 2 * at->y + 4, im->y.inputs);
    const i64 end = input_element(im, at->item, bottom, 0);
    if (LIKELY(is_plain(&im->source, count % LANES ? end : end - LANES)))
        points_as(to, step, im, *at, channel, count, 1);
    else
        points_as(to, step, im, *at, channel, count, 0);
}

// The 2 x 2 outputs of 16 products that are `step` apart.
INLINE void points_to_pixels(float *to, i64 down, i64 across, const float *from, i64 step, i64 cols,
                             int adds) {
    EACH_VECTOR(i, cols) {
        vf s[2][4];
        UNROLLED(x, 4) {
            vf m[4];
            UNROLLED(y, 4) m[y] = load(from + (4 * y + x) * step + i);
            s[0][x] = m[0] + m[1] + m[2], s[1][x] = m[1] - m[2] - m[3];
        }
        UNROLLED(y, 2) {
            float *row = to + y * down + i;
            const vf left = s[y][0] + s[y][1] + s[y][2], right = s[y][1] - s[y][2] - s[y][3];
            store(row, adds ? left + load(row) : left);
            store(row + across, adds ? right + load(row + across) : right);
        }
    }
}

// A strip's sums are [2][2 * TILE_ROWS] pixels: the upper rows of its squares, then the lower.
static void winograd_band(const void *pass, i64 band, const void *own) {
    const ConvPass *p = pass;
    const ConvWorkspace *w = own;
    const Conv *c = p->call->plan;
    const Image *im = &p->image;
    const i64 stride = round_up(p->cols, TILE_COLS), down = 2 * TILE_ROWS * stride;
    const i64 top = band * c->band_rows, bottom = smaller(top + c->band_rows, p->rows);
    Ahead ahead;
    Tile tile = {.depth = p->count,
                 .a_row = round_up(p->count, LANES),
                 .a_step = 1,
                 .b_step = TILE_COLS,
                 .c_row = stride,
                 .ahead = c->prefetch ? &ahead : NULL};
    // One vector more than needed, so that the points do not share cache sets.
    const i64 point_step = TILE_ROWS * tile.a_row + LANES,
              product_step = TILE_ROWS * stride + LANES;
    Place next = place_of(p->top + top, p->height, p->width);
    for (i64 row = top; row < bottom; row += TILE_ROWS) {
        const i64 rows = smaller(TILE_ROWS, bottom - row);
        float *sums = p->sums ? p->sums + 4 * row * stride : w->strip;
        // The runs of output pixels that the strip makes.
        struct {
            float *sums;
            i64 pixel, count;
        } runs[2 * TILE_ROWS], *end = runs;
        for (i64 r = 0; r < rows; r++) {
            pixels_to_points(w->patches + r * tile.a_row, point_step, im, &next, p->channel,
                             p->count);
            for (i64 y = 0; p->is_last && (!r || !next.x) && y < 2; y++) {
                if (2 * next.y + y == im->y.count) break;
                end->sums = sums + y * down + 2 * r * stride;
                end->pixel = output_pixel(im, (Place){next.item, 2 * next.y + y, 2 * next.x});
                end++->count = smaller(2 * (rows - r), im->x.count - 2 * next.x);
            }
            advance(&next, 1, p->height, p->width);
        }
        if (c->prefetch) {
            ahead.next = ahead.count = 0;
            for (i64 i = 0; i < end - runs; i++)
                want_outputs(&ahead, p, runs[i].pixel, runs[i].count);
            Place at = next;
            for (i64 r = 0, run; r < TILE_ROWS; r += run) {
                run = smaller(TILE_ROWS - r, p->width - at.x);
                want_pixels(&ahead, im, at, run, 2, p->channel, p->count);
                advance(&at, run, p->height, p->width);
            }
            spread_fetches(&tile, 16 * parts_of(p->cols, TILE_COLS));
        }
        for (i64 point = 0; point < 16; point++) {
            tile.a = w->patches + point * point_step;
            run_panels(&tile, p, p->panels + point * p->count * TILE_COLS,
                       w->products + point * product_step, rows, 0, NULL);
        }
        for (i64 r = 0; r < rows; r++)
            points_to_pixels(sums + 2 * r * stride, down, stride, w->products + r * stride,
                             product_step, p->cols, !p->is_first);
        for (i64 i = 0; i < end - runs; i++)
            finish_sums(p, w, runs[i].sums, runs[i].pixel, runs[i].count);
    }
}
