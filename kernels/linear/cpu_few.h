// What the kernels for a few rows on a CPU share. They apply a norm's weight to x, and its factor to the sums.

#include "cpu_finish.h"
#include "normed.h"

#define AHEAD 2048  // bytes of weights that are prefetched

// The tile's row m. `squares` is the sum over its row of x.
INLINE void finish_row(CONTEXT Tile t, int m, float16* y, float squares) {
    NO_UNROLL for (int n = 0; n < COLUMNS && t.first_column + n < p.columns; n += 32) {
        float* sums = (float*)y + n;
        if (HAS(norm_weight)) {
            NO_UNROLL for (int i = 0; i < 8; i++) vstore4(normed(PASS vload4(i, sums), squares, x_start(PASS t, m)), i, sums);
        }
        finish32(PASS t, m, n, y + n / 16);
    }
}
