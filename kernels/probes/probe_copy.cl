// target = source, in quads of 16 bytes: the most that a device moves through its memory.
// source, target: int32 [items * RUN * 4]. An invocation moves RUN adjacent quads.

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    for (int i = 0; i < RUN; i++) {
        const int at = 4 * (GLOBAL_ID * RUN + i);
        STW4(target, at, LDW4(source, at));
    }
}
