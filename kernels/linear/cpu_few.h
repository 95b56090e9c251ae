// What the kernels for a few rows on a CPU share. They apply a norm's weight to x, and its factor to the sums.

#include "cpu_finish.h"
#include "normed.h"

#define AHEAD 2048  // bytes of weights that are prefetched
#define STREAMS 2

// A core reads memory faster in several streams, so a tile's columns take turns from STREAMS equal parts of it.
// Turns past the last are the next tile's, which the same thread usually runs next.
INLINE int column_in_turn(uint turn) {
    const uint own = turn % COLUMNS;
    return turn - own + own % STREAMS * (COLUMNS / STREAMS) + own / STREAMS;
}

INLINE __global const uchar* row_in_turn(CONTEXT Tile t, int turn) {
    return ADDRESS(weight, weight_row(PASS t, column_in_turn(turn)) * p.weight_stride);
}

// By how many turns prefetches lead, if each reads this many bytes.
INLINE int lead_of(int bytes) { return (1 + AHEAD / (bytes * STREAMS)) * STREAMS; }

INLINE float sum8(float8 a) {
    const float4 b = a.lo + a.hi;
    return (b.x + b.z) + (b.y + b.w);
}

INLINE void clear_rows(float16 (*y)[COLUMNS / 16], float16* squares) {
    EACH(m, ROWS) {
        squares[m] = 0.0f;
        for (int n = 0; n < COLUMNS / 16; n++) y[m][n] = 0.0f;
    }
}

// 16 values from k on of the row of x at `start`, times the norm's weight. Their squares are added to `squares`.
INLINE float16 weighted16(CONTEXT int start, int k, int valid, float16* squares) {
    const float16 values = LD16(x, start + k, valid);
    if (!HAS(norm_weight)) return values;
    *squares += values * values;
    return values * LD16(norm_weight, k, valid);
}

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
