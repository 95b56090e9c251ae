// Copies running softmaxes between the rows of `partial` (softmax.h, one split) and
// tops [rows], totals [rows] and sums [rows, DV]: into `partial` if PACK, else out of it.
// An invocation owns one float of `partial`.

#define STATS ((DV + 15) / 16 * 16)

KERNEL {
    const int at = GLOBAL_ID, row = at / (STATS + 4), i = at % (STATS + 4);
    if (at >= p.items) return;
    if (PACK != 0) {
        ST(partial, at, i < DV ? LD(sums, row * DV + i) : i == STATS ? LD(tops, row) : i == STATS + 1 ? LD(totals, row) : 0.0f);
    } else if (i < DV) {
        ST(sums, row * DV + i, LD(partial, at));
    } else if (i == STATS) {
        ST(tops, row, LD(partial, at));
    } else if (i == STATS + 1) {
        ST(totals, row, LD(partial, at));
    }
}
