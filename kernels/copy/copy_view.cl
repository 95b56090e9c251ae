// target[to_first + sum of i_n to_n] = source[from_first + sum of i_n from_n], over four axes of which the
// last three have the sizes p.size1 to p.size3. Elements of one type keep their bits; floats of two types
// are converted. An invocation owns one element.

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int i3 = GLOBAL_ID % p.size3, i2 = GLOBAL_ID / p.size3 % p.size2;
    const int i1 = GLOBAL_ID / p.size3 / p.size2 % p.size1, i0 = GLOBAL_ID / p.size3 / p.size2 / p.size1;
    const int from = p.from_first + i0 * p.from0 + i1 * p.from1 + i2 * p.from2 + i3 * p.from3;
    const int to = p.to_first + i0 * p.to0 + i1 * p.to1 + i2 * p.to2 + i3 * p.to3;
    if (source_type == target_type) STB(target, to, LDB(source, from));
    else ST(target, to, LD(source, from));
}
