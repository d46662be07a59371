// One launch serves several tensors. Slot s has sizes_of(s) elements and the groups from
// firsts_of(s). The loads and stores of a role, such as g_load, go to the tensor in `slot`.
var<private> slot: i32;

// Sets `slot`, and gives this thread's first element and the end of the group's share.
fn find_share() -> vec2<i32> {
    for (var other = 1; other < SLOTS; other++) {
        if group >= firsts_of(other) { slot = other; }
    }
    let start = (group - firsts_of(slot)) * (4 * QUADS * THREADS);
    return vec2(start + thread, min(sizes_of(slot), start + 4 * QUADS * THREADS));
}

fn tl_elementwise_each() {
    let share = find_share();
    for (var at = share.x; at < share.y; at += THREADS) { program(array(at), at, real()); }
}

// out: [groups, sums], where the second sum is that of the large squares.
fn tl_sum_squares() {
    let share = find_share();
    var totals = vec2(0.0);
    for (var at = share.x; at < share.y; at += THREADS) {
        let value = x_load(at);
        totals += vec2(value * value, large_square(value, SHRINK));
    }
    totals = vec2(team_fold(totals.x, THREADS, 1, true), team_fold(totals.y, THREADS, 1, true));
    if thread < arg.sums { out_store(group * arg.sums + thread, totals[thread]); }
}

// Group s adds up the `sums` that the groups of slot s have left.
fn tl_sum_slots() {
    let own = min(group, SLOTS - 1);
    var total = 0.0;
    for (var at = firsts_of(own) + thread; at < ends_of(own); at += THREADS) {
        total += sums_load(at);
    }
    total = team_fold(total, THREADS, 1, true);
    if thread == 0 { out_store(group, total); }
}

// The rule of `kernels.StepScalars`, for gradients g, parameters p, moments m and v, and
// remainders r.
fn tl_optimizer_step() {
    let share = find_share();
    var clip = 1.0;
    if has_total_squares {
        let squares = total_squares_load(0);
        let shrunk = total_squares_load(i32(arg.totals > 1));
        if !is_finite(shrunk) { return; }
        let norm = select(f32_sqrt(shrunk) / SHRINK, f32_sqrt(squares), is_finite(squares));
        if norm > arg.max_norm { clip = arg.max_norm / norm; }
    }
    var unbias = vec2(arg.unbias1, arg.unbias2);
    if arg.totals > 2 { unbias = vec2(total_squares_load(2), total_squares_load(3)); }
    for (var at = share.x; at < share.y; at += THREADS) {
        var value = p_load(at);
        if REMAINDERS != 0 {
            let whole = value + r_load(at);
            if operand_round(whole) == value { value = whole; }
        }
        var direction = g_load(at) * clip + arg.l2 * value;
        if MOMENTS == 1 {
            direction += arg.beta1 * m_load(at);
            m_store(at, direction);
        } else if MOMENTS == 2 {
            let first = arg.beta1 * m_load(at) + arg.rest1 * direction;
            let second = arg.beta2 * v_load(at) + arg.rest2 * direction * direction;
            m_store(at, first);
            v_store(at, second);
            direction = first * unbias.x / (f32_sqrt(second * unbias.y) + arg.eps);
        }
        value = value * arg.keep - arg.lr * direction;
        p_store(at, value);
        if REMAINDERS != 0 { r_store(at, value - operand_round(value)); }
    }
}
