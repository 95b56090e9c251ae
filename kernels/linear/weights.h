// Reads the buffer `weight`: rows of p.depth weights, p.weight_stride elements apart.
// linattn/operators/linear/layout.py draws a row.
//
// A kernel takes a row in items: 32 quantised weights, or 8 floats. load_item only loads, so that it can
// be issued long before its use. Weight i of an item is
//   scaling.x * code + scaling.y,  with code = item_codes(item, i / 4)[i % 4], scaling = item_scaling(item, i / 16).

#include "../include/quads.h"
#include "codebooks.h"

#define QUANTISED (LOW != 0)
#define ITEM (QUANTISED ? 32 : 8)
#define ITEM_QUADS (ITEM / 4)

#define HAS_OFFSETS (SCALES == HALF_SCALE_AND_OFFSET || SCALES == TWO_NIBBLE_PAIRS || (SCALES == BYTE_SCALE_AND_MINIMUM && TABLE == 0))
#define SCALED_IN_HALVES (SCALES == TWO_BYTE_SCALES || SCALES == TWO_NIBBLE_PAIRS || SCALES == TWO_ODD_NIBBLES || SCALES == TWO_FLOAT8)
#define IN_BLOCKS (SCALES >= BYTE_SCALE_AND_MINIMUM && SCALES <= TWO_ODD_NIBBLES)  // of 256 weights, with a float16 scale
// The items whose scales share a word, as a power of two.
#define SCALES_SHIFT (SCALES == HALF_SCALE_AND_OFFSET ? 0 : SCALES == ODD_NIBBLE ? 3 : SCALES == TWO_ODD_NIBBLES || SCALES == EXPONENT ? 2 : 1)

struct Item {
    uint4 first, second;  // floats, or the low bits of codes
    uint2 high;           // with a codebook: the signs, and the word with the extra bits
    int extras_at;        // their first bit there
    uint scales, block;
};
#ifndef GLSL
typedef struct Item Item;
#endif

// The two scale words of an item. `start` is its row's first element.
INLINE uint2 load_scales(CONTEXT int start, int index) {
    const int items = p.depth / 32, at = start + items * (LOW + HIGH) + items * ITEM_EXTRA_BITS / 32;
    const uint own = LDW(weight, at + (index >> SCALES_SHIFT));
    if (!IN_BLOCKS && SCALES != TWO_FLOAT8) return make_uint2(own, 0u);
    return make_uint2(own, LDW(weight, at + (items >> SCALES_SHIFT) + (IN_BLOCKS ? index >> 3 : 0)));
}

// Past the row's end it is the last item again, whose products with zeros are zero.
INLINE Item load_item(CONTEXT int row, int index) {
    index = min(index, (p.depth - 1) / ITEM);
    Item item;
    item.first = item.second = make_uint4(0u, 0u, 0u, 0u);
    item.high = make_uint2(0u, 0u);
    item.scales = item.block = 0u;
    item.extras_at = index * ITEM_EXTRA_BITS & 31;
    const int start = row * p.weight_stride, left = p.depth - index * ITEM;
    if (!QUANTISED) {
        const int at = start + 8 * index;
        if (ALIGNED == 0) {
            item.first = as_uint4(LD_QUAD(weight, at, left));
            item.second = as_uint4(LD_QUAD(weight, at + 4, left - 4));
        } else {
            item.first = LDW4(weight, at);
            if (weight_type == TYPE_F32) item.second = LDW4(weight, at + 4);
        }
        return item;
    }
    if (LOW == 1) {
        item.first.x = LDW(weight, start + index);
    } else if (LOW == 2) {
        const uint2 pair = LDW2(weight, start + 2 * index);
        item.first = make_uint4(pair.x, pair.y, 0u, 0u);
    } else {
        item.first = LDW4(weight, start + LOW * index);
        if (LOW == 8) item.second = LDW4(weight, start + 8 * index + 4);
    }
    const int high = start + p.depth / 32 * LOW + HIGH * index;
    if (HIGH == 1) item.high.x = LDW(weight, high);
    if (HIGH == 2) item.high = LDW2(weight, high);
    if (EXTRA_BITS != 0) item.high.y = LDW(weight, start + p.depth / 32 * (LOW + HIGH) + (index * ITEM_EXTRA_BITS >> 5));
    const uint2 scales = load_scales(PASS start, index);
    item.scales = scales.x;
    item.block = scales.y;
    return item;
}

INLINE float signed_byte(uint word) { return to_float(to_int(word << 24) >> 24); }

// Of the first or the second 16 weights of item `index`. Every product here is exact, but for that with a row's factor.
INLINE float2 scaling_of(uint scales, uint block, int index, int side) {
    if (!QUANTISED) return make2(1.0f, 0.0f);
    if (SCALES == HALF_SCALE_AND_OFFSET) return unpack_halves(scales);
    const uint own = scales >> ((32 >> SCALES_SHIFT) * (index & (1 << SCALES_SHIFT) - 1));
    if (SCALES == EXPONENT) return make2(as_float((own & 255u) < 2u ? 0x200000u << (own & 1u) : (own & 255u) - 1u << 23), 0.0f);
    if (SCALES == TWO_FLOAT8) return make2(float8_half(own >> (8 * side)) * as_float(block), 0.0f);
    if (SCALES == HALF_SCALE) return make2(unpack_halves(own).x, 0.0f);
    const float2 outer = unpack_halves(block);
    if (HAS_CODEBOOK) return make2(outer.x * (1.0f / SCALE_DIVISOR) * to_float((SCALED_IN_HALVES ? own >> (4 * side) : own) << 1 & 30u | 1u), 0.0f);
    if (SCALES == BYTE_SCALE_AND_MINIMUM) return make2(outer.x * signed_byte(own), -outer.y * to_float(own >> 8 & 255u));
    const uint bits = own >> (8 * side);
    if (SCALES == TWO_BYTE_SCALES) return make2(outer.x * signed_byte(bits), 0.0f);
    return make2(outer.x * to_float(bits & 15u), -outer.y * to_float(bits >> 4 & 15u));
}
#define item_scaling(item, index, side) scaling_of((item).scales, (item).block, index, side)

// The 16 levels of a table, plus ZERO, a byte each.
#define IQ4_WORD(code) ((code) < 8u ? ((code) < 4u ? 0x3f2d1801u : 0x766a5d4fu) : ((code) < 12u ? 0xa6998d81u : 0xf1d9c5b5u))
#define E2M1_WORD(code) ((code) < 8u ? ((code) < 4u ? 0x13121110u : 0x1c181614u) : ((code) < 12u ? 0x0d0e0f10u : 0x04080a0cu))
#define LEVEL_WORD(code) (TABLE == IQ4 ? IQ4_WORD(code) : E2M1_WORD(code))
INLINE uint level_of(uint code) { return LEVEL_WORD(code) >> (8u * (code & 3u)) & 255u; }

// The same for four codes of E2M1 at once. The magnitudes 0 1 2 3 4 6 8 12 are the codes plus 0 0 0 0 0 1 2 5.
INLINE uint float4_levels(uint codes) {
    const uint beyond_four = codes & (codes >> 2 & 0x01010101u) * 3u;
    const uint raised = (codes & 0x07070707u) + beyond_four + (beyond_four & beyond_four << 1) + EACH_BYTE(ZERO);
    return SIGNED_BYTES(raised, codes >> 3 & 0x01010101u);
}

// Quad q of a plane of `bits` bits, as the low bits of four bytes.
#define PLANE_QUAD(word, bits, q) ((word) >> ((bits) * ((q) / (bits))) & ((1u << (bits)) - 1u) * 0x01010101u)

// Quad q of a quantised item, as bytes that are ZERO too large.
INLINE uint item_bytes(CONTEXT Item item, int q) {
    if (HAS_CODEBOOK) {
        const uint extras = item.high.y >> item.extras_at;
        const uint word = codebook_word(PASS ENTRY_OF(word_of(item.first, INDEX_OF(q) / 4), extras, q));
        return TABLE == IQ1 ? IQ1_BYTES(word, extras, q) : SIGNED_BYTES(word, PLANE_QUAD(item.high.x, 1, q));
    }
    const int low = LOW != 0 ? LOW : 1, high = HIGH != 0 ? HIGH : 1;  // not max(), which Oclgrind does not fold
    uint bytes = PLANE_QUAD(word_of(q % low < 4 ? item.first : item.second, q % low & 3), low, q);
    if (HIGH != 0) bytes |= PLANE_QUAD(q % high == 0 ? item.high.x : item.high.y, high, q) << LOW;
    if (TABLE == E2M1) return float4_levels(bytes);
    if (TABLE == IQ4) {
        bytes = level_of(bytes & 15u) | level_of(bytes >> 8 & 15u) << 8 | level_of(bytes >> 16 & 15u) << 16 | level_of(bytes >> 24) << 24;
    }
    return bytes;
}

INLINE float4 item_codes(CONTEXT Item item, int q) {
    if (!QUANTISED) {
        if (weight_type == TYPE_F32 || ALIGNED == 0) return as_float4(q == 0 ? item.first : item.second);
        return unpack4(weight_type, q == 0 ? item.first.xy : item.first.zw);
    }
    const uint bytes = item_bytes(PASS item, q);
    if (MANTISSAS == 0) return unpack_bytes(TYPE_U8, bytes) - to_float(ZERO);
    // Where conversions are slow, a byte becomes the last bits of 2^23 or of 2^15, which is then taken away.
    const uint upper = bytes >> 16;
    const float4 raised = as_float4(make_uint4((bytes & 0xffu) | 0x4b000000u, (bytes & 0xff00u) | 0x47000000u,
                                               (upper & 0xffu) | 0x4b000000u, (upper & 0xff00u) | 0x47000000u));
    PRECISE const float4 codes = raised - make4(to_float(8388608 + ZERO), to_float(32768 + ZERO), to_float(8388608 + ZERO), to_float(32768 + ZERO));
    return codes;
}

// Quad q of item `index`.
INLINE float4 item_weights(CONTEXT Item item, int index, int q) {
    const float2 scaling = item_scaling(item, index, q / 4);
    const float4 scaled = item_codes(PASS item, q) * scaling.x;
    return HAS_OFFSETS ? scaled + scaling.y : scaled;
}
