// target[i] = source[i] for `words` 32-bit words, or 0 where there is no source.
// An invocation moves RUN words: adjacent ones if RUN is long (a CPU), else strided by the grid.

KERNEL {
    const int item = GLOBAL_ID;
    if (item >= p.items) return;
    const int first = RUN > 4 ? item * RUN : item;
    const int stride = RUN > 4 ? 1 : p.items;
    const int count = min(RUN, (p.words - first + stride - 1) / stride);
    for (int i = 0; i < count; i++) {
        const int at = first + i * stride;
        STW(target, at, HAS(source) ? LDW(source, at) : 0u);
    }
}
