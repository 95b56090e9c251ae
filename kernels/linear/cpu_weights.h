// Decodes an item of weights (weights.h) into a CPU's vectors.

#include "../include/vectors.h"
#include "weights.h"

INLINE int16 levels16(int16 codes) {
    const int16 low = codes < 4 ? (int16)(LEVEL_WORD(0u)) : (int16)(LEVEL_WORD(4u));
    const int16 high = codes < 12 ? (int16)((int)LEVEL_WORD(8u)) : (int16)((int)LEVEL_WORD(12u));
    return (codes < 8 ? low : high) >> 8 * (codes & 3) & 255;
}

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
    const Item item = load_item(PASS row, index);
    EACH(side, 2) {
        int16 codes;
        if (HAS_CODEBOOK) {
            uint quads[4];
            EACH(q, 4) quads[q] = item_bytes(PASS item, 4 * side + q);
            codes = CONVERT16(int, as_uchar16((uint4)(quads[0], quads[1], quads[2], quads[3])));
        } else {
            codes = plane16(ADDRESS(weight, start + LOW * index), LOW, side);
            if (HIGH != 0) codes |= plane16(ADDRESS(weight, start + p.depth / 32 * LOW + HIGH * index), HIGH, side) << LOW;
            if (TABLE != 0) codes = levels16(codes);
        }
        const float2 scaling = item_scaling(item, index, side);
        const float offset = HAS_OFFSETS ? scaling.y : -scaling.x * ZERO;
        out[side] = CONVERT16(float, codes) * scaling.x + offset;
    }
}
