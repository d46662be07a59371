// A sum of squares may overflow where its root does not. So beside it runs a second sum, of the
// large values alone and shrunk, as in Blue's algorithm. It stands in if the first is infinite.

// contract.kernels.shrink: 2^-64, or 2^-512 for doubles.
DEVICE real shrink(void) {
    const real single = 1 / (4294967296.0f * 4294967296.0f), twice = single * single;
    return sizeof(real) == 8 ? twice * twice * twice * twice : single;
}

// The others cannot count in such a sum, and their squares would be subnormal, which is slow.
DEVICE real add_large_square(real total, real value, real factor) {
    const real shrunk = fabs(value) <= 4294967296.0f ? 0 : value * factor;
    return fma(shrunk, shrunk, total);
}
