// Windows on an image [B, H, W, C]: where their taps fall, and copies of what they see.

// One axis of a Window of the contract.
PLAN(Axis, { i64 pixels, places, kernel, stride, padding, dilation; });

// Along one axis, output first + i * step of `outputs` is a sum over u < taps: of the input at
// offset + i * stride + u * gap, if that is within `inputs`, times the weight tap + u * tap_step.
typedef struct {
    i64 inputs, outputs, count, first, step;
    i64 taps, offset, stride, gap, tap, tap_step;
} Walk;

INLINE Walk forward_walk(const Axis *a) {
    return (Walk){.inputs = a->pixels,
                  .outputs = a->places,
                  .count = a->places,
                  .step = 1,
                  .taps = a->kernel,
                  .offset = -a->padding,
                  .stride = a->stride,
                  .gap = a->dilation,
                  .tap_step = 1};
}

// The adjoint. Pixels that are a stride apart meet the same taps, so each such phase is a
// convolution of its own, and no product is spent on the zeros between windows.
INLINE i64 phases_of(const Axis *a) { return smaller(a->stride, a->pixels); }

static Walk backward_walk(const Axis *a, i64 phase) {
    Walk w = {.inputs = a->places,
              .outputs = a->pixels,
              .first = phase,
              .step = a->stride,
              .count = parts_of(a->pixels - phase, a->stride),
              .stride = 1,
              .gap = 1};
    for (i64 tap = a->kernel - 1; tap >= 0; tap--) {
        const i64 shift = phase + a->padding - tap * a->dilation;
        if (shift % a->stride) continue;
        if (w.taps == 0) w.tap = tap, w.offset = shift / a->stride;
        if (w.taps == 1) w.tap_step = tap - w.tap, w.gap = shift / a->stride - w.offset;
        w.taps++;
    }
    return w;
}

// The taps of the output `i` that are inside the image, from `begin` up to `end`.
typedef struct {
    i64 start, begin, end;  // `start` is where tap 0 falls
} Taps;

INLINE Taps taps_of(const Walk *w, i64 i) {
    Taps r = {w->offset + i * w->stride, 0, w->taps};
    if (r.start < 0) r.begin = smaller(w->gap == 1 ? -r.start : parts_of(-r.start, w->gap), r.end);
    if (r.start + (r.end - 1) * w->gap >= w->inputs) {
        const i64 room = larger(w->inputs - r.start, 0);
        r.end = larger(w->gap == 1 ? room : parts_of(room, w->gap), r.begin);
    }
    return r;
}

// A tensor whose values are rounded to the dtype `round` as they are read.
typedef struct {
    Line all;
    i64 round;
} Source;

INLINE Source source_of(const char *at, i64 dtype, i64 size, i64 operands) {
    return (Source){row_of(at, dtype, 0, size), operands == dtype ? F32 : operands};
}

// Whether the elements before `end` can be loaded in whole vectors as they are.
INLINE int is_plain(const Source *s, i64 end) {
    return s->all.dtype == F32 && s->round == F32 && end + LANES <= s->all.count;
}

// Lanes that the caller has no use for hold other elements, or zeros.
INLINE vf fetch(const Source *s, i64 element, const int plain) {
    if (plain) return load((const float *)s->all.at + element);
    return rounded_to(get((Line){s->all.at, s->all.dtype, 1, s->all.count}, element), s->round);
}

// Asks for float32 elements that will be fetched soon. They need not be inside the source.
INLINE void prefetch_vectors(const Source *s, i64 element, const int vectors) {
    UNROLLED(line, (vectors * LANES + 15) / 16)
        __builtin_prefetch(s->all.at + 4 * element + 64 * line, 0, 2);
}

// An image, and how one phase walks over it.
typedef struct {
    Source source;
    i64 channels;
    Walk y, x;
} Image;

// One output of a phase.
typedef struct {
    i64 item, y, x;
} Place;

INLINE Place place_of(i64 number, i64 height, i64 width) {
    return (Place){number / width / height, number / width % height, number % width};
}

// `count` is at most what is left of the row.
INLINE void advance(Place *p, i64 count, i64 height, i64 width) {
    if ((p->x += count) < width) return;
    p->x = 0;
    if (++p->y == height) p->y = 0, p->item++;
}

INLINE i64 input_element(const Image *im, i64 item, i64 y, i64 x) {
    return ((item * im->y.inputs + y) * im->x.inputs + x) * im->channels;
}

INLINE i64 output_pixel(const Image *im, Place p) {
    const i64 y = im->y.first + p.y * im->y.step, x = im->x.first + p.x * im->x.step;
    return (p.item * im->y.outputs + y) * im->x.outputs + x;
}

INLINE int item_is_plain(const Image *im, Place p, Taps y) {
    const i64 last = y.start + (y.end - 1) * im->y.gap;
    return is_plain(&im->source, input_element(im, p.item, last + 1, 0));
}

// The barrier keeps these short loops from becoming calls of memset and memcpy.
#define EACH_VECTOR_HERE(i, count) \
    for (i64 i = 0; i < (count); i += LANES, ({ __asm__("" : "+r"(i)); }))

INLINE float *zeros_to(float *to, i64 count) {
    EACH_VECTOR_HERE(i, count) store(to + i, (vf){0});
    return to + count;
}

INLINE void gather_as(float *to, const Image *im, i64 element, Taps y, Taps x, i64 count,
                      const int plain) {
    const Source source = im->source;
    const i64 taps = im->x.taps, across = im->x.gap * im->channels;
    const i64 down = im->y.gap * im->x.inputs * im->channels, below = im->y.taps - y.end;
    // Taps whose channels follow one another in memory are one run.
    const i64 runs = across == count ? 1 : x.end - x.begin;
    const i64 length = across == count ? (x.end - x.begin) * count : count;
    if (plain && runs == 1 && x.end - x.begin == taps && y.begin + below == 0) {  // most windows
        for (i64 u = 0; u < y.end; u++, to += length, element += down)
            EACH_VECTOR_HERE(i, length) store(to + i, fetch(&source, element + i, 1));
        return;
    }
    to = zeros_to(to, y.begin * taps * count);
    for (i64 u = y.begin; u < y.end; u++) {
        to = zeros_to(to, x.begin * count);
        for (i64 run = 0, at = element + u * down + x.begin * across; run < runs; run++) {
            EACH_VECTOR_HERE(i, length) store(to + i, fetch(&source, at + i, plain));
            to += length, at += across;
        }
        to = zeros_to(to, (taps - x.end) * count);
    }
    zeros_to(to, below * taps * count);
}

// Copies what the window at `p` sees of `count` channels from `channel` on, as [taps, count]. It
// may write up to a vector past that.
static void gather_patch(float *to, const Image *im, const Place *p, i64 channel, i64 count) {
    const Taps y = taps_of(&im->y, p->y), x = taps_of(&im->x, p->x);
    const i64 element = input_element(im, p->item, y.start, x.start) + channel;
    if (LIKELY(item_is_plain(im, *p, y)))
        gather_as(to, im, element, y, x, count, 1);
    else
        gather_as(to, im, element, y, x, count, 0);
}

// The same for TILE_ROWS windows along a row, to patches that are `apart`. Returns 0 unless they
// take every channel of adjacent pixels and meet no edge, as most strips of a first layer do.
INLINE int gather_strip(float *to, i64 apart, const Image *im, Place p, i64 count) {
    const Taps y = taps_of(&im->y, p.y), x = taps_of(&im->x, p.x);
    const int is_inside = y.end - y.begin == im->y.taps && x.begin == 0 &&
                          taps_of(&im->x, p.x + TILE_ROWS - 1).end == im->x.taps;
    if (!is_inside || im->x.gap * im->channels != count || !item_is_plain(im, p, y)) return 0;
    const float *from =
        (const float *)im->source.all.at + input_element(im, p.item, y.start, x.start);
    const i64 length = im->x.taps * count, step = im->x.stride * count;
    for (i64 u = 0; u < y.end; u++, to += length, from += im->y.gap * im->x.inputs * count)
        EACH_VECTOR_HERE(i, length)
    UNROLLED(r, TILE_ROWS) store(to + r * apart + i, load(from + r * step + i));
    return 1;
}

// Queues the pixels that the windows from `p` to the end of its row, or `windows` of them, are the
// first to see. They move on by `rows` rows of `scale` outputs each.
INLINE void want_pixels(Ahead *ahead, const Image *im, Place p, i64 windows, i64 scale, i64 channel,
                        i64 count) {
    const Line all = im->source.all;
    const i64 top = im->y.offset + p.y * scale * im->y.stride;
    const i64 bottom = top + (scale - 1) * im->y.stride + (im->y.taps - 1) * im->y.gap;
    const i64 left = larger(im->x.offset + p.x * scale * im->x.stride, 0);
    const i64 skip = im->x.taps == 1 ? im->x.stride : 1;
    const i64 width = smaller(windows * scale * im->x.stride + im->x.taps - 1, im->x.inputs - left);
    const i64 fresh =
        p.y ? smaller(scale * im->y.stride, scale + im->y.taps - 1) : bottom - top + 1;
    for (i64 y = larger(bottom - fresh + 1, 0); y <= smaller(bottom, im->y.inputs - 1); y++) {
        const Grid row = {all.at, all.dtype, skip * im->channels, 1};
        const Grid from = grid_from(row, 0, input_element(im, p.item, y, left) + channel);
        if (count == row.row_stride)
            want(ahead, from, 1, width * count);
        else
            want(ahead, from, parts_of(width, skip), count);
    }
}

// `lanes` runs of a source, `step` apart, as columns: square[i] holds element i of each run.
INLINE void load_square(vf square[LANES], const Source *s, i64 first, i64 step, i64 lanes) {
    if (LIKELY(lanes == LANES && is_plain(s, first + (LANES - 1) * step))) {
        UNROLLED(i, LANES) square[i] = fetch(s, first + i * step, 1);
    } else {
        vf some[LANES] = {0};
        for (i64 i = 0; i < lanes; i++) some[i] = fetch(s, first + i * step, 0);
        UNROLLED(i, LANES) square[i] = some[i];
    }
    transpose(square);
}
