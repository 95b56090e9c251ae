// `linear` (linear.h) on a CPU, with float32 x. A work-item owns a tile.
//
// With few ROWS, vectors run along the depth, and weights are decoded straight into the products. With
// many, a panel of weights is decoded and transposed into the L1 cache, and vectors run along the columns.

#include "../include/vectors.h"
#include "linear.h"
#include "normed.h"

#define PANEL 128  // deep
#ifdef __AVX512F__
#define TOGETHER 8  // rows whose sums fill the registers
#else
#define TOGETHER 2
#endif

// 16 codes of a plane of `bits` bits, from those of its item.
INLINE int16 plane16(__global const uchar* at, int bits, int side) {
    if (bits == 8) return CONVERT16(int, vload16(side, at));
    if (bits == 4) return CONVERT16(int, vload16(0, at)) >> (4 * side) & 15;
    const int low = *(__global const int*)at;
    if (bits == 1) return (int16)(low) >> ((int16)(0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27) + 4 * side) & 1;
    const int8 words = (int8)((int4)(low), (int4)(((__global const int*)at)[1]));
    return (int16)(words, words) >> ((int16)(0, 8, 16, 24, 0, 8, 16, 24, 2, 10, 18, 26, 2, 10, 18, 26) + 4 * side) & 3;
}

// The weights of a row from 32 * index on, of which there is at least one. Those past its end are 0.
INLINE void decode32(CONTEXT int row, int index, float16* out) {
    const int start = row * p.weight_stride, left = p.depth - 32 * index;
    if (!QUANTISED) {
        EACH(side, 2) out[side] = LD16(weight, start + 32 * index + 16 * side, WHOLE ? 16 : left - 16 * side);
        return;
    }
    const uint2 scales = load_scales(PASS start, index);
    EACH(side, 2) {
        int16 codes = plane16(ADDRESS(weight, start + LOW * index), LOW, side);
        if (HIGH != 0) codes |= plane16(ADDRESS(weight, start + p.depth / 32 * LOW + HIGH * index), HIGH, side) << LOW;
        if (TABLE != 0) {
            const int16 low = codes < 4 ? (int16)(LEVEL_WORD(0u)) : (int16)(LEVEL_WORD(4u));
            const int16 high = codes < 12 ? (int16)((int)LEVEL_WORD(8u)) : (int16)((int)LEVEL_WORD(12u));
            codes = (codes < 8 ? low : high) >> 8 * (codes & 3) & 255;
        }
        const float2 scaling = scaling_of(scales.x, scales.y, index, side);
        const float offset = HAS_OFFSETS ? scaling.y : -scaling.x * ZERO;
        out[side] = CONVERT16(float, codes) * scaling.x + offset;
    }
}

INLINE void along_the_depth(CONTEXT Tile t) {
    int starts[ROWS];
    float squares[ROWS];
    EACH(m, ROWS) {
        starts[m] = x_start(PASS t, m);
        float16 sum = 0.0f;
        for (int k = 0; HAS(norm_weight) && k < p.depth; k += 16) {
            const float16 values = LD16(x, starts[m] + k, p.depth - k);
            sum += values * values;
        }
        squares[m] = sum16(sum);
    }
    NO_UNROLL for (int first = 0; first < COLUMNS && t.first_column + first < p.columns; first += 4) {
        float16 acc[ROWS][4];
        int rows[4];
        EACH(n, 4) rows[n] = weight_row(PASS t, first + n);
        EACH(m, ROWS) EACH(n, 4) acc[m][n] = 0.0f;
        NO_UNROLL for (int index = 0; 32 * index < p.depth; index++) {
            float16 values[ROWS][2];
            EACH(m, ROWS) EACH(side, 2) {
                const int k = 32 * index + 16 * side, valid = WHOLE ? 16 : p.depth - k;
                values[m][side] = LD16(x, starts[m] + k, valid);
                if (HAS(norm_weight)) values[m][side] *= LD16(norm_weight, k, valid);
            }
            EACH(n, 4) {
                float16 weights[2];
                PREFETCH(ADDRESS(weight, rows[n] * p.weight_stride) + 4L * p.weight_stride * TYPE_BYTES(weight_type) +
                         index * (QUANTISED ? 4 * (LOW + HIGH + 1) : 32 * TYPE_BYTES(weight_type)));
                decode32(PASS rows[n], index, weights);
                EACH(m, ROWS) acc[m][n] += weights[0] * values[m][0] + weights[1] * values[m][1];
            }
        }
        EACH(m, ROWS) {
            const float4 y = make4(sum16(acc[m][0]), sum16(acc[m][1]), sum16(acc[m][2]), sum16(acc[m][3]));
            finish_in_tile(PASS t, m, first, HAS(norm_weight) ? normed(PASS y, squares[m], starts[m]) : y, early_in_tile(PASS t, m, first));
        }
    }
}

INLINE void along_the_columns(CONTEXT Tile t) {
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
    NO_UNROLL for (int m = 0; m < count; m++) NO_UNROLL for (int n = 0; n < 32; n += 4)
        finish_in_tile(PASS t, m, n, vload4(0, (const float*)sums[m] + n), early_in_tile(PASS t, m, n));
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (t.first_weight < 0) return;
#if ROWS < 8
    along_the_depth(PASS t);
#else
    along_the_columns(PASS t);
#endif
}
