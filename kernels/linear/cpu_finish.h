// Takes a tile's sums to the result on a CPU, where `finish` would call the library's exp for every pair.

#include "../include/vectors.h"
#include "linear.h"

// The tile's row m, in the 32 columns from n on.
INLINE void finish32(CONTEXT Tile t, int m, int n, const float16* y) {
    const int row = result_row(PASS t, m), column = t.first_column + n;
    if (row >= 0 && PAIRS != 0 && !HAS(bias) && !HAS(residual) && column + 32 <= p.columns) {
        const float16 a = (float16)(y[0].even, y[1].even), b = (float16)(y[0].odd, y[1].odd);
        const float16 power = -1.4426950408889634f * (a < 0.0f ? -a : a), small = power > -125.0f ? power_of_two16(power) : 0.0f;
        ST16(result, row * p.width + (p.first + column) / 2, 16, a * ((a < 0.0f ? small : 1.0f) / (1.0f + small)) * b);
        return;
    }
    NO_UNROLL for (int i = 0; i < 32; i += 4)
        finish_in_tile(PASS t, m, n + i, vload4(0, (const float*)y + i), early_in_tile(PASS t, m, n + i));
}
