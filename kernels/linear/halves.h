// Decodes weights (weights.h) to float16, two at a time.

#include "../include/half_pairs.h"
#include "weights.h"

// The scale and the offset of 16 weights, times a power of two: as floats or, with MANTISSAS, each twice in a word.
INLINE uint2 half_scaling(Item item, int index, int side, float factor) {
    const float2 scaling = item_scaling(item, index, side) * factor;
    if (MANTISSAS == 0) return make_uint2(as_uint(scaling.x), as_uint(scaling.y));
    return make_uint2(operand_halves(scaling.x, scaling.x), operand_halves(scaling.y, scaling.y));
}

// Quad q of an item. Floats are in their order; quantised weights come as the pairs (0, 2) and (1, 3).
INLINE uint2 item_halves(CONTEXT Item item, int q, uint2 scaling, float factor) {
    if (!QUANTISED) {
        if (weight_type == TYPE_F16) return q == 0 ? item.first.xy : item.first.zw;
        const float4 values = item_codes(PASS item, q) * factor;
        return make_uint2(operand_halves(values.x, values.y), operand_halves(values.z, values.w));
    }
    if (MANTISSAS == 0) {
        const float4 scaled = item_codes(PASS item, q) * as_float(scaling.x), values = HAS_OFFSETS ? scaled + as_float(scaling.y) : scaled;
        return make_uint2(operand_halves(values.x, values.z), operand_halves(values.y, values.w));
    }
    // Where conversions are slow, a code in the last bits of 1024 is added to it.
    const uint bytes = item_bytes(PASS item, q), raised_zero = (0x6400u + to_uint(ZERO)) * 0x10001u;
    const uint even = subtract_halves((bytes & 0x00ff00ffu) | 0x64006400u, raised_zero);
    const uint odd = subtract_halves((bytes >> 8 & 0x00ff00ffu) | 0x64006400u, raised_zero);
    const uint offset = HAS_OFFSETS ? scaling.y : 0u;
    return make_uint2(fma_halves(even, scaling.x, offset), fma_halves(odd, scaling.x, offset));
}
