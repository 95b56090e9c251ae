// target = source, or 0 where there is no source, in rows of p.words 32-bit words.
//
//   rows  [n, 2]  the source row and the target row of each copy; a target of -1 is idle.
//                 Without it there is one row.
//
// An invocation moves RUN words of a row: adjacent ones if RUN is long (a CPU), else strided.

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int each = (p.words + RUN - 1) / RUN, row = GLOBAL_ID / each, item = GLOBAL_ID % each;
    const int from = HAS(rows) ? LDI(rows, 2 * row) : 0, to = HAS(rows) ? LDI(rows, 2 * row + 1) : 0;
    if (to < 0) return;
    const int first = RUN > 4 ? item * RUN : item;
    const int stride = RUN > 4 ? 1 : each;
    const int count = min(RUN, (p.words - first + stride - 1) / stride);
    for (int i = 0; i < count; i++) {
        const int at = first + i * stride;
        STW(target, to * p.words + at, HAS(source) ? LDW(source, from * p.words + at) : 0u);
    }
}
