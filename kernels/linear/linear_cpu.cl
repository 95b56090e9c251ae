// `linear` (linear.h) for many rows of float32 x on a CPU. A work-item owns a tile.
//
// A panel of weights is decoded and transposed into the L1 cache, and vectors run along the columns.

#include "cpu_finish.h"
#include "cpu_weights.h"

#define PANEL 128  // deep
#ifdef __AVX512F__
#define TOGETHER 8  // rows whose sums fill the registers
#else
#define TOGETHER 2
#endif

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (t.first_weight < 0) return;
    float16 sums[ROWS][2], panel[PANEL][2];
    int starts[ROWS], count = 0;
    for (int m = 0; m < ROWS; m++) {
        starts[m] = x_start(PASS t, m);
        count += result_row(PASS t, m) >= 0;
        sums[m][0] = sums[m][1] = 0.0f;
    }
    NO_UNROLL for (int first = 0; first < p.depth; first += PANEL) {
        const int depth = min(PANEL, p.depth - first);
        NO_UNROLL for (int k = 0; k < depth; k += 32) NO_UNROLL for (int band = 0; band < 2; band++) {
            float16 square[2][16], weights[2];
            NO_UNROLL for (int n = 0; n < 16; n++) {
                decode32(PASS weight_row(PASS t, 16 * band + n), (first + k) / 32, weights);
                EACH(side, 2) square[side][n] = weights[side];
            }
            NO_UNROLL for (int side = 0; side < 2; side++) {
                transpose16(square[side]);
                EACH(i, 16) panel[k + 16 * side + i][band] = square[side][i];
            }
        }
        NO_UNROLL for (int m = 0; m < count; m += TOGETHER) {
            float16 acc[TOGETHER][2];
            __global const float* rows[TOGETHER];
            EACH(i, TOGETHER) {
                acc[i][0] = acc[i][1] = 0.0f;
                rows[i] = (__global const float*)ADDRESS(x, starts[m + i] + first);
            }
            _Pragma("unroll 2") for (int k = 0; k < depth; k++) EACH(i, TOGETHER) EACH(band, 2) acc[i][band] += panel[k][band] * rows[i][k];
            EACH(i, TOGETHER) EACH(band, 2) sums[m + i][band] += acc[i][band];
        }
    }
    NO_UNROLL for (int m = 0; m < count; m++) finish32(PASS t, m, 0, sums[m]);
}
