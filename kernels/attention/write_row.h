// Writes a key or a value into its page, in the page's type:
//   int8   scale = (max - min) / 255,  offset = min + 128 scale,  code = rint((x - min) / scale) - 128
//   fp8    scale = max |x| / 448,      offset = 0,                code = e4m3(x / scale)

#include "../include/quads.h"
#include "page_rows.h"

// Elements past the row's end repeat its last, which leaves its range as it is.
INLINE float4 source4(CONTEXT bool is_value, int row, int i) {
    const int width = is_value ? DV : D, at = row * width, last = width - 1;
    if (width % 4 == 0) return is_value ? LD4(v, at + min(i, width - 4)) : LD4(k, at + min(i, width - 4));
    const int a = at + min(i, last), b = at + min(i + 1, last), c = at + min(i + 2, last), d = at + min(i + 3, last);
    return is_value ? make4(LD(v, a), LD(v, b), LD(v, c), LD(v, d)) : make4(LD(k, a), LD(k, b), LD(k, c), LD(k, d));
}

INLINE uint code_of(int type, float x) {
    if (type == TYPE_I8) return to_uint(to_int(fmin(fmax(x, -128.0f), 127.0f))) & 255u;
    const float size = fmin(fabs(x), 448.0f);
    const uint bits = as_uint(size);
    const uint normal = ((bits + 0x7ffffu + ((bits >> 20) & 1u)) >> 20) - (120u << 3);
    return (size < 0.015625f ? to_uint(rint(size * 512.0f)) : normal) | (as_uint(x) >> 31 << 7);
}

INLINE uint largest_bits(uint bits, float4 x) {
    const uint4 sizes = as_uint4(x) & 0x7fffffffu;
    return max(max(bits, max(sizes.x, sizes.y)), max(sizes.z, sizes.w));
}

#define STORE_WORD(segment) STW(segment, word, bits.x);
#define STORE_PAIR(segment) STW2(segment, word, make_uint2(bits.x, bits.y));
#define STORE_QUAD(segment) STW4(segment, word, bits);
INLINE void store_words(CONTEXT int page, int word, uint4 bits, int count) {
    if (count == 1) { IN_SEGMENT(page, STORE_WORD) }
    if (count == 2) { IN_SEGMENT(page, STORE_PAIR) }
    if (count == 4) { IN_SEGMENT(page, STORE_QUAD) }
}

// Each lane finds the row's range for itself, which is quicker than sharing it through memory.
// With LANES_SHUFFLE the lanes are a subgroup, and share the work.
INLINE void quantise_row(CONTEXT Row r, bool is_value, int type, int width) {
    float4 lows = source4(PASS is_value, r.row, 0), highs = lows;
    uint largest = 0u;
#ifdef LANES_SHUFFLE
    for (int first = 0; first < width; first += 4 * LANES) {
        const float4 x = source4(PASS is_value, r.row, first + 4 * r.lane);
#else
    for (int first = 0; first < width; first += 4 * LANES) EACH(n, LANES) {  // a GPU has that many loads in flight
        const float4 x = source4(PASS is_value, r.row, first + 4 * n);
#endif
        lows = fmin(lows, x);
        highs = fmax(highs, x);
        largest = largest_bits(largest, x);
    }
    const bool is_int8 = type == TYPE_I8;
    float low = is_int8 ? fmin(fmin(lows.x, lows.y), fmin(lows.z, lows.w)) : 0.0f;
    float high = fmax(fmax(highs.x, highs.y), fmax(highs.z, highs.w));
#ifdef LANES_SHUFFLE
    largest = subgroup_largest(largest);
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) {
        low = fmin(low, shuffle_xor(low, mask));
        high = fmax(high, shuffle_xor(high, mask));
    }
#endif
    const float scale = is_int8 ? (high - low) / 255.0f : as_float(largest) / 448.0f;
    const float inverse = 1.0f / fmax(scale, SMALLEST_RANGE);
    if (r.lane == 0) {
        // Codes cannot hold NaN or infinity, so the scale does.
        const uint scale_bits = largest >= 0x7f800000u ? 0x7fc00000u : as_uint(scale);
        const float offset = is_int8 ? low + 128.0f * scale : 0.0f;
        store_words(PASS r.page, r.scale_word, make_uint4(scale_bits, as_uint(offset), 0u, 0u), 2);
    }
    for (int i = r.lane * 4; i < (width + 15) / 16 * 16; i += LANES * 4) {
        const float4 scaled = (source4(PASS is_value, r.row, i) - low) * inverse;
        const float4 x = first_of(is_int8 ? rint(scaled) - 128.0f : scaled, width - i);
        const uint codes = code_of(type, x.x) | code_of(type, x.y) << 8 | code_of(type, x.z) << 16 | code_of(type, x.w) << 24;
        store_words(PASS r.page, r.word + i / 4, make_uint4(codes, 0u, 0u, 0u), 1);
    }
}

INLINE void write_row_of(CONTEXT Row r, bool is_value) {
    const int type = is_value ? V_TYPE : K_TYPE, width = is_value ? DV : D;
    if (QUANTISED(type)) {
        quantise_row(PASS r, is_value, type, width);
    } else if (type == (is_value ? v_type : k_type) && width % 16 == 0) {
        const int run = 16 / TYPE_BYTES(type);
        for (int i = r.lane; i < width / run; i += LANES) {
            const int at = r.row * width + i * run;
            store_words(PASS r.page, r.word + i * 4, is_value ? LDW4(v, at) : LDW4(k, at), 4);
        }
    } else {
        for (int i = r.lane * 4; i < (width + 15) / 16 * 16; i += LANES * 4) {
            const float4 x = first_of(source4(PASS is_value, r.row, i), width - i);
            const uint2 halves = pack4(type, x);
            if (type == TYPE_F32) store_words(PASS r.page, r.word + i, as_uint4(x), 4);
            else store_words(PASS r.page, r.word + i / 2, make_uint4(halves.x, halves.y, 0u, 0u), 2);
        }
    }
}

INLINE void write_row(CONTEXT Row r) {
    if (r.is_value != 0) write_row_of(PASS r, true);
    else write_row_of(PASS r, false);
}
