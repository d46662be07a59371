// A thread runs the program on four neighbours along the last axis. The generated PROGRAM reads
// `at` (their coordinates), `count` (how many of them exist) and `position`.
KERNEL {
    const idx quad = GROUP * THREADS + THREAD;
    if (quad >= lines * quads) return;
    idx at[RANK], line = lines > 1 ? quad / quads : 0;
    at[RANK - 1] = 4 * (quad - line * quads);
    const idx count = shape[RANK - 1] - at[RANK - 1];
    const idx position = line * shape[RANK - 1] + at[RANK - 1];
    UNROLL for (int axis = RANK - 2; axis >= 0; axis--) {
        const idx outer = axis > 0 && line >= shape[axis] ? line / shape[axis] : 0;
        at[axis] = line - outer * shape[axis];
        line = outer;
    }
    PROGRAM;
}
