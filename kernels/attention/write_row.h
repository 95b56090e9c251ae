// Writes a key or a value into its page, in the page's type:
//   int8   scale = (max - min) / 255,  offset = min + 128 scale,  code = rint((x - min) / scale) - 128
//   fp8    scale = max |x| / 448,      offset = 0,                code = e4m3(x / scale)
// For a key, x may be its difference from the page's centre (pages.h), and the scale is rounded up to make room
// for the unit. The centre is the large elements of the page's first key, rounded to 13 bits or more. So what is
// stored depends on no later key, nor on how the keys were dealt to calls.

#include "../include/quads.h"
#include "page_rows.h"

#define CENTRE_FROM (1.0f / 64.0f)  // of the first key's largest magnitude: smaller elements would only add noise
// What a key's range must shrink to, for it to be centred. fp8 also loses where small elements grow.
#define CENTRE_GAIN (K_TYPE == TYPE_I8 ? 0.875f : 0.625f)
#define LARGEST_CENTRE 32512.0f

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

#ifdef GLSL
#define STORED_WORD(r, word) page_word(r.page, word)
#define STORE_WORD(segment) STW(segment, word, bits.x);
#define STORE_PAIR(segment) STW2(segment, word, make_uint2(bits.x, bits.y));
#define STORE_QUAD(segment) STW4(segment, word, bits);
INLINE void store_words(CONTEXT Row r, int word, uint4 bits, int count) {
    if (count == 1) { IN_SEGMENT(r.page, STORE_WORD) }
    if (count == 2) { IN_SEGMENT(r.page, STORE_PAIR) }
    if (count == 4) { IN_SEGMENT(r.page, STORE_QUAD) }
}
#else
#define STORED_WORD(r, word) r.segment[word]
INLINE void store_words(CONTEXT Row r, int word, uint4 bits, int count) {
    __global uint* at = r.segment + word;
    if (count == 1) *at = bits.x;
    if (count == 2) *(__global uint2*)at = bits.xy;
    if (count == 4) *(__global uint4*)at = bits;
}
#endif

INLINE uint codes_of(int type, float4 x) {
    return code_of(type, x.x) | code_of(type, x.y) << 8 | code_of(type, x.z) << 16 | code_of(type, x.w) << 24;
}

// Runs the statement that follows for quads `i` of a row. Each lane takes all of them, which is quicker than
// sharing what it finds through memory. With LANES_SHUFFLE the lanes are a subgroup, and share the work.
#ifdef LANES_SHUFFLE
#define EACH_QUAD(i, width) for (int first_ = 0, i = 4 * r.lane; first_ < (width); first_ += 4 * LANES, i += 4 * LANES)
#define OVER_LANES(x, join) UNROLL for (int mask = 1; mask < LANES; mask *= 2) x = join(x, shuffle_xor(x, mask))
#define LARGEST_OVER_LANES subgroup_largest
#else
#define EACH_QUAD(i, width) /* a GPU has LANES loads in flight */ \
    for (int first_ = 0; first_ < (width); first_ += 4 * LANES) UNROLL for (int n_ = 0, i = first_; n_ < LANES; n_++, i += 4)
#define OVER_LANES(x, join)
#define LARGEST_OVER_LANES(x) (x)
#endif

// Of a page's centre: its unit, and the size below which an element of the first key is left out of it.
INLINE float2 centre_sizes(CONTEXT Row r) {
    if (r.first_row < 0) return make2(centre_unit(as_float(STORED_WORD(r, key_scale_word(PASS r.page, r.head, 0)))), 0.0f);
    uint largest = 0u;
    EACH_QUAD(i, D) largest = largest_bits(largest, source4(PASS false, r.first_row, i));
    largest = LARGEST_OVER_LANES(largest);
    const int exponent = largest < 0x7f800000u ? max(to_int(largest >> 23) - 13, 0) : 0;
    return make2(as_float(to_uint(exponent >> 1) << 24), as_float(largest) * CENTRE_FROM);
}

// Elements i to i + 3 of the centre, in its unit. Those past the row's end go with what source4 gives there.
INLINE float4 own_centre4(CONTEXT Row r, float2 sizes, int i) {
    if (r.first_row < 0) {
        const int word = centre_word(PASS r.page, r.head, 0) + min(i, D - 1) / 4;
        const float4 stored = centre_of(STORED_WORD(r, word), STORED_WORD(r, word + K_WORDS));
        const float last = part4(stored, (D - 1) % 4);
        return D % 4 == 0 ? stored : make4(i < D ? stored.x : last, i + 1 < D ? stored.y : last, i + 2 < D ? stored.z : last, i + 3 < D ? stored.w : last);
    }
    if (sizes.x == 0.0f) return splat4(0.0f);
    const float4 first = source4(PASS false, r.first_row, i);
    const float4 codes = rint(first * as_float(0x7f000000u - as_uint(sizes.x)));
    return clamp(codes, -LARGEST_CENTRE, LARGEST_CENTRE) * step(splat4(sizes.y), fabs(first));
}

// The least element and the scale of a row, from those of its quads' columns.
INLINE float2 row_range(CONTEXT int type, float4 lows, float4 highs) {
    float low = -max4(-lows), high = max4(highs);
    OVER_LANES(low, fmin);
    OVER_LANES(high, fmax);
    return type == TYPE_I8 ? make2(low, (high - low) / 255.0f) : make2(0.0f, fmax(high, -low) / 448.0f);
}

INLINE void quantise_row(CONTEXT Row r, bool is_value, int type, int width) {
    const bool is_int8 = type == TYPE_I8, is_first = !is_value && r.row == r.first_row;
    const float2 sizes = is_value ? make2(0.0f, 0.0f) : centre_sizes(PASS r);
    float4 lows = splat4(3.4028234e38f), highs = -lows, centred_lows = lows, centred_highs = highs;
    uint largest = 0u;
    EACH_QUAD(i, width) {
        const float4 x = source4(PASS is_value, r.row, i), centred = is_value ? x : x - sizes.x * own_centre4(PASS r, sizes, i);
        lows = fmin(lows, x);
        highs = fmax(highs, x);
        centred_lows = fmin(centred_lows, centred);
        centred_highs = fmax(centred_highs, centred);
        largest = largest_bits(largest, x);
    }
    largest = LARGEST_OVER_LANES(largest);
    const float2 whole = row_range(PASS type, lows, highs), narrowed = is_value ? whole : row_range(PASS type, centred_lows, centred_highs);
    // The first key always has the unit, which is where later launches find it.
    const bool is_centred = !is_value && (is_first || narrowed.y < CENTRE_GAIN * whole.y);
    const float2 range = is_centred ? narrowed : whole;
    const float unit = is_centred ? sizes.x : 0.0f, low = range.x;
    uint scale_bits = as_uint(fmax(range.y, SMALLEST_RANGE));
    if (!is_value) scale_bits = (scale_bits | UNIT_BITS) + 1u + (as_uint(unit) >> 24);
    const float scale = as_float(scale_bits), inverse = 1.0f / scale;
    if (r.lane == 0) {
        // Codes cannot hold NaN or infinity, so the scale does.
        if (max(largest, scale_bits) >= 0x7f800000u) scale_bits = as_uint(NOT_A_NUMBER);
        const float offset = is_int8 ? low + 128.0f * scale : 0.0f;
        store_words(PASS r, r.scale_word, make_uint4(scale_bits, as_uint(offset), 0u, 0u), 2);
    }
    for (int i = r.lane * 4; i < (width + 15) / 16 * 16; i += LANES * 4) {
        const float4 centre = is_value ? splat4(0.0f) : first_of(own_centre4(PASS r, sizes, i), width - i);
        const float4 scaled = (source4(PASS is_value, r.row, i) - unit * centre - low) * inverse;
        const uint codes = codes_of(type, first_of(is_int8 ? rint(scaled) - 128.0f : scaled, width - i));
        store_words(PASS r, r.word + i / 4, make_uint4(codes, 0u, 0u, 0u), 1);
        const float4 leading = floor((centre + 128.0f) * (1.0f / 256.0f));
        if (is_first) EACH(digit, 2) {
            const uint digits = codes_of(TYPE_I8, digit == 0 ? leading : centre - 256.0f * leading);
            store_words(PASS r, centre_word(PASS r.page, r.head, digit) + i / 4, make_uint4(digits, 0u, 0u, 0u), 1);
        }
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
            store_words(PASS r, r.word + i * 4, is_value ? LDW4(v, at) : LDW4(k, at), 4);
        }
    } else {
        for (int i = r.lane * 4; i < (width + 15) / 16 * 16; i += LANES * 4) {
            const float4 x = first_of(source4(PASS is_value, r.row, i), width - i);
            const uint2 halves = pack4(type, x);
            if (type == TYPE_F32) store_words(PASS r, r.word + i, as_uint4(x), 4);
            else store_words(PASS r, r.word + i / 2, make_uint4(halves.x, halves.y, 0u, 0u), 2);
        }
    }
}

INLINE void write_row(CONTEXT Row r) {
    if (r.is_value != 0) write_row_of(PASS r, true);
    else write_row_of(PASS r, false);
}
