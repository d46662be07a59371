// For dense [rows, width] operands, with a team for each row. A row is read again for each pass
// over it, from the cache. Past the last row, a team has no columns but still meets the barriers.
struct Row { number: i32, base: i32, first: i32, end: i32, leads: bool }

fn find_row() -> Row {
    let number = team_line(group, arg.team, 1);
    let lane = team_lane(arg.team, 1);
    let base = number * arg.width;
    let exists = number < arg.rows;
    return Row(number, base, base + lane, select(0, base + arg.width, exists), exists && lane == 0);
}

fn row_sum(value: f32) -> f32 { return team_fold(value, arg.team, 1, true); }

// The largest value of the first operand's row, and the sum of exp(value - largest).
fn softmax_terms(row: Row) -> vec2<f32> {
    var top = -infinity();
    for (var at = row.first; at < row.end; at += arg.team) { top = max(top, leading_load(at)); }
    top = team_fold(top, arg.team, 1, false);
    var total = 0.0;
    for (var at = row.first; at < row.end; at += arg.team) {
        total += f32_exp(leading_load(at) - top);
    }
    return vec2(top, row_sum(total));
}

fn tl_softmax() {
    let row = find_row();
    let terms = softmax_terms(row);
    let log_total = f32_log(terms.y);
    for (var at = row.first; at < row.end; at += arg.team) {
        let gap = settled(x_load(at) - terms.x);
        y_store(at, select(f32_exp(gap) / terms.y, gap - log_total, arg.logarithm != 0));
    }
}

fn tl_softmax_backward() {
    let row = find_row();
    var total = 0.0;
    for (var at = row.first; at < row.end; at += arg.team) {
        total += dy_load(at) * select(y_load(at), 1.0, arg.logarithm != 0);
    }
    total = row_sum(total);
    for (var at = row.first; at < row.end; at += arg.team) {
        let y = y_load(at);
        let dy = dy_load(at);
        dx_store(at, select(y * (dy - total), dy - f32_exp(y) * total, arg.logarithm != 0));
    }
}

// targets, losses, counted: [rows].
fn tl_cross_entropy() {
    let row = find_row();
    let terms = softmax_terms(row);
    if !row.leads { return; }
    let wanted = targets_load(row.number);
    var loss = 0.0;
    if wanted == arg.ignored {
    } else if wanted < 0 || wanted >= arg.width {
        report_bad_index(wanted, arg.width);
    } else {
        loss = f32_log(terms.y) - settled(logits_load(row.base + wanted) - terms.x);
    }
    losses_store(row.number, loss);
    counted_store(row.number, counted_value(wanted != arg.ignored));
}

fn tl_cross_entropy_backward() {
    let row = find_row();
    let terms = softmax_terms(row);
    if row.number >= arg.rows { return; }
    let wanted = targets_load(row.number);
    let slope = dlosses_load(row.number * arg.dlosses_stride);
    for (var at = row.first; at < row.end; at += arg.team) {
        let gap = f32_exp(logits_load(at) - terms.x) / terms.y - f32(at - row.base == wanted);
        dlogits_store(at, select(gap * slope, 0.0, wanted == arg.ignored));
    }
}

// (rough, fine, factor) for the row of x. The mean is rough + fine: the second pass finds what
// rounding left of a large one. Without `centered` both are 0. norm_sums.cl explains the shares.
fn norm_terms(row: Row) -> vec3<f32> {
    const term_share = 0x1p-20f;
    const gap_share = SHRINK / 1024.0;
    var rough = 0.0;
    if arg.centered != 0 {
        for (var at = row.first; at < row.end; at += arg.team) {
            rough += settled(x_load(at) * term_share);
        }
    }
    rough = row_sum(rough) / (f32(arg.width) * term_share);
    var sums = vec3(0.0);
    for (var at = row.first; at < row.end; at += arg.team) {
        let gap = settled(x_load(at) - rough);
        sums += vec3(settled(gap * term_share), gap * gap, large_square(gap, gap_share));
    }
    let fine = select(0.0, row_sum(sums.x) / (f32(arg.width) * term_share), arg.centered != 0);
    let squares = vec2(row_sum(sums.y), row_sum(sums.z));
    let is_large = !is_finite(squares.x);
    let share = select(1.0, gap_share, is_large);
    let centre = settled(fine * share);
    let variance = select(squares.x, squares.y, is_large) / f32(arg.width) - centre * centre;
    let unit = select(1.0, share, variance > 0.0);
    return vec3(rough, fine, unit / f32_sqrt(f32_max(variance, 0.0) + arg.eps * unit * unit));
}

fn normalized(at: i32, terms: vec3<f32>) -> f32 {
    return (settled(x_load(at) - terms.x) - terms.y) * terms.z;
}

fn gain_of(column: i32) -> f32 { return select(1.0, weight_load(column), has_weight); }

// weight, bias: [width].
fn tl_norm() {
    let row = find_row();
    let terms = norm_terms(row);
    for (var at = row.first; at < row.end; at += arg.team) {
        y_store(at, normalized(at, terms) * gain_of(at - row.base) + bias_load(at - row.base));
    }
}

// moments: [rows, 4], what norm_parameters needs to normalize each row again.
fn tl_norm_backward() {
    let row = find_row();
    let terms = norm_terms(row);
    var sums = vec2(0.0);
    for (var at = row.first; at < row.end; at += arg.team) {
        sums += dy_load(at) * gain_of(at - row.base) * vec2(1.0, normalized(at, terms));
    }
    let shift = select(0.0, row_sum(sums.x) / f32(arg.width), arg.centered != 0);
    let tilt = row_sum(sums.y) / f32(arg.width);
    for (var at = row.first; at < row.end; at += arg.team) {
        let slope = settled(dy_load(at) * gain_of(at - row.base));
        dx_store(at, (slope - normalized(at, terms) * tilt - shift) * terms.z);
    }
    if row.leads { moments_store4(4 * row.number, 1, 3, vec4(terms, 0.0)); }
}

// dweight, dbias: [parts, width], the sums over each `chunk` rows of x and dy. A team takes a
// column, so neighbouring threads read neighbouring columns.
fn tl_norm_parameters() {
    let lane = team_lane(arg.team, arg.spacing);
    let column = team_line(group / arg.parts, arg.team, arg.spacing);
    let part = group % arg.parts;
    let end = select(0, min(arg.rows, (part + 1) * arg.chunk), column < arg.width);
    var sums = vec2(0.0);
    for (var row = part * arg.chunk + lane; row < end; row += arg.team) {
        let at = row * arg.width + column;
        sums += dy_load(at) * vec2(normalized(at, moments_load4(4 * row, 1, 3).xyz), 1.0);
    }
    let of_weight = team_fold(sums.x, arg.team, arg.spacing, true);
    let of_bias = team_fold(sums.y, arg.team, arg.spacing, true);
    if lane == 0 && column < arg.width {
        dweight_store(part * arg.width + column, of_weight);
        dbias_store(part * arg.width + column, of_bias);
    }
}
