// Q K^T of attention_matrix.cl as a product of int8 codes, which only inline PTX reaches. A row of `stage`
// then starts with its DP codes, and a key's goes on with its scale and offset, and a digit of the centre: the
// first in even rows, and the second in odd ones.

#ifdef GLSL
#define INTEGERS false
#else
#define INTEGERS (Q_INT8 != 0 && DP % 32 == 0 && REREADS == 0)
#endif

// Both store the run `index` of the row that starts at the quad `at`.
INLINE void stage_query_codes(CONTEXT int at, int index, int r, float flip) {
    EACH(part, 2) QUAD_WORD(stage, at, 2 * index + part) = pack_codes(listed_codes4(PASS r, 8 * index + 4 * part) * flip);
}
INLINE void stage_key_codes(CONTEXT int at, int index, Run run, uint2 digits) {
    QUAD_WORD(stage, at, 2 * index) = run.low.x;
    QUAD_WORD(stage, at, 2 * index + 1) = run.low.y;
    if (index == 0) stage[at + DP / 16] = run.low.zwzw;
    QUAD_WORD(stage, at + DP / 16 + 1, 2 * index) = digits.x;
    QUAD_WORD(stage, at + DP / 16 + 1, 2 * index + 1) = digits.y;
}

#ifndef GLSL
#include "mma_words.h"

// For a lane's two rows of a tile: what a code of 1 stands for, and then the sum of the row's elements.
INLINE float4 scales_of_queries(CONTEXT const MatrixA* queries, int first_row) {
    int4 sums = 0;
    EACH(d, DP / 32) sums = mma_bytes(queries[d], make_uint2(0x01010101u, 0x01010101u), sums);
    const float2 units = make2(QUERY_UNIT(first_row + matrix_row(0)), QUERY_UNIT(first_row + matrix_row(2)));
    return make4(units.x, units.y, units.x * sums.x, units.y * sums.z);
}

// Of the codes of a lane's two rows with the centre.
INLINE float2 centre_products(CONTEXT const MatrixA* queries, int at, int stride) {
    int4 sums = 0;
    EACH(d, DP / 32) {
        MatrixB b;
        LOAD_B_T(b, stage, at + DP / 16 + 1 + 2 * d, stride);
        sums = mma_bytes(queries[d], b.xy, sums);
    }
    return convert_float2(256 * sums.xz + sums.yw);
}

INLINE MatrixC integer_scores(CONTEXT const MatrixA* queries, float4 scales, float2 by_centre, int at, int stride) {
    // No sum reaches 2^22, so added to the bits of this float it is that float's last places.
    const float base = 12582912.0f;
    int4 sums[2] = {as_int(base), as_int(base)};
    EACH(d, DP / 32) {
        MatrixB b;
        LOAD_B_T(b, stage, at + 2 * d, stride);
        sums[0] = mma_bytes(queries[d], b.xy, sums[0]);
        sums[1] = mma_bytes(queries[d], b.zw, sums[1]);
    }
    MatrixC scores;
    EACH(side, 2) {
        const float2 even = as_float2(stage[at + matrix_column(4 * side) * stride + DP / 16].xy);
        const float2 odd = as_float2(stage[at + matrix_column(4 * side + 1) * stride + DP / 16].xy);
        const float2 units = make2(centre_unit(even.x), centre_unit(odd.x));
        const float4 x = (as_float4(sums[side]) - base) * scales.xxyy * make4(even.x, odd.x, even.x, odd.x) +
                         scales.zzww * make4(even.y, odd.y, even.y, odd.y) + (by_centre * scales.xy).xxyy * units.xyxy;
        EACH(e, 4) ELEMENT(scores, 4 * side + e) = part4(x, e);
    }
    return scores;
}
#endif
