// Helpers for every kernel. All files here share one set of names, and a shader takes only the
// declarations that its kernel, `tl_NAME`, reaches. Grids and parameters are those of kernels/.
//
// The dialect supplies `arg` (the sizes and scalars), `real`, the settings as constants, and for
// each buffer x: x_value, x_load, x_load4, x_store, x_store4 and has_x. Indices are in elements.
// Every thread of a group reaches every barrier.

var<private> thread: i32;
var<private> group: i32;

// A compiler may assume that no float is NaN or infinite, and may reorder sums. So special values
// are told by their bits, and `settled` hides a value's origin behind a zero that it cannot see.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits ^ arg.zero); }
fn unfolded(bits: u32) -> u32 { return bits; }
fn settled(x: f32) -> f32 { return from_bits(bitcast<u32>(x)); }
fn size_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & 0x80000000u; }
fn infinity() -> f32 { return from_bits(0x7f800000u); }
fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }
fn is_zero(x: f32) -> bool { return size_bits(x) == 0u; }
fn is_finite(x: f32) -> bool { return size_bits(x) < 0x7f800000u; }
// As in large_squares.cl: the square of a large value times `factor`, and 0 for the others.
const SHRINK = 0x1p-64f;
fn large_square(x: f32, factor: f32) -> f32 {
    let shrunk = settled(select(x, 0.0, size_bits(x) <= 0x4f800000u) * factor);
    return shrunk * shrunk;
}
fn f32_is_nan(x: f32) -> bool { return size_bits(x) > 0x7f800000u; }
fn i32_is_nan(x: i32) -> bool { return false; }
fn u32_is_nan(x: u32) -> bool { return false; }
fn i64_is_nan(x: i64) -> bool { return false; }
fn u64_is_nan(x: u64) -> bool { return false; }
fn are_numbers(a: f32, b: f32) -> bool { return max(size_bits(a), size_bits(b)) <= 0x7f800000u; }
fn with_sign(x: f32, bit: u32) -> f32 { return bitcast<f32>(size_bits(x) | bit); }

// 64-bit integers, where the adapter has them, are stored as two words.
fn joined(low: u32, high: u32) -> u64 { return (u64(high) << 32u) | u64(low); }

// These stand in for conversions: wgpu extends an integer by the sign of the new type, and Mesa
// compares an extended one wrongly.
fn u32_extend(x: u32) -> u64 { return joined(x, 0u); }
fn i32_extend(x: i32) -> u64 { return joined(u32(x), u32(x >> 31u)); }

// These propagate NaN.
fn f32_max(a: f32, b: f32) -> f32 { return select(not_a_number(), max(a, b), are_numbers(a, b)); }
fn f32_min(a: f32, b: f32) -> f32 { return select(not_a_number(), min(a, b), are_numbers(a, b)); }

// Halves are converted in integers: the built-in functions may truncate, and may drop subnormals.
fn bfloat16_widen(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn bfloat16_narrow(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let rounded = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;  // ties go to even
    return select(rounded, (bits >> 16u) | 0x40u, f32_is_nan(x));
}

fn float16_widen(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let small = bitcast<u32>(f32(size) * 0x1p-24f);
    return bitcast<f32>(select(normal, small, size < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn float16_narrow(x: f32) -> u32 {
    let size = size_bits(x);
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let small = bitcast<u32>(bitcast<f32>(size) + 0.5) - 0x3f000000u;  // the sum does the rounding
    let bits = select(select(normal, small, size < 0x38800000u), 0x7e00u, f32_is_nan(x));
    return bits | (sign_bit(x) >> 16u);
}

// A group is cut into teams of `team` threads, whose lanes are `spacing` threads apart.
fn team_lane(team: i32, spacing: i32) -> i32 { return (thread / spacing) & (team - 1); }

fn team_line(number: i32, team: i32, spacing: i32) -> i32 {
    return number * (THREADS / team) + select(thread & (spacing - 1), thread / team, spacing == 1);
}

var<workgroup> team_values: array<real, THREADS>;
var<workgroup> team_quads: array<vec4<real>, THREADS>;

// Gives every lane the sum of the team's values if `adding`, and else their `fold`.
fn team_fold(value: real, team: i32, spacing: i32, adding: bool) -> real {
    let lane = team_lane(team, spacing);
    var mine = value;
    team_values[thread] = mine;
    workgroupBarrier();
    for (var gap = team / 2; gap > 0; gap /= 2) {
        if lane < gap {
            let other = team_values[thread + gap * spacing];
            mine = select(fold(mine, other), mine + other, adding);
            team_values[thread] = mine;
        }
        workgroupBarrier();
    }
    mine = team_values[thread - lane * spacing];
    workgroupBarrier();
    return mine;
}

// The sum of the team's quads, in lane 0 alone. A kernel calls it once.
fn team_sum4(value: vec4<real>, team: i32, spacing: i32) -> vec4<real> {
    let lane = team_lane(team, spacing);
    var mine = value;
    for (var gap = team / 2; gap > 0; gap /= 2) {
        if lane >= gap && lane < 2 * gap { team_quads[thread] = mine; }
        workgroupBarrier();
        if lane < gap { mine += team_quads[thread + gap * spacing]; }
    }
    return mine;
}

// The first bad index stays in `fault` until the host has read it. Word 3 is the claim to it.
fn report_bad_index(index: i32, size: i32) {
    if fault_raise(3) == 0u {
        fault_store(0, arg.label);
        fault_store(1, size);
        fault_store(2, index);
    }
}

// Sets some bytes of a word, for the ends of an upload: a copy moves only whole words.
fn tl_mend() {
    if thread == 0 { out_store(0, (out_load(0) & ~arg.mask) | arg.bits); }
}

// A thread runs the program on four neighbours along the last axis. If an operand is transposed,
// 2^weave neighbouring threads take neighbouring lines.
fn tl_elementwise() {
    let woven = 1 << u32(arg.weave);
    let quad = (group * THREADS + thread) >> u32(arg.weave);
    let line = quad / arg.quads * woven + (thread & (woven - 1));
    if line >= arg.lines { return; }
    let first = 4 * (quad % arg.quads);
    let width = shape_of(RANK - 1);
    var at = coordinates(line);
    for (var column = first; column < min(first + 4, width); column++) {
        at[RANK - 1] = column;
        program(at, line * width + column, real());
    }
}
