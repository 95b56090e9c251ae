// The layout of a KV cache; linattn/memory/page_format.py is the host's side of it.
//
// A page holds PAGE consecutive tokens of one sequence, for all p.kv_heads heads:
//   keys          [heads][PAGE][DP]   of K_TYPE    DP and DVP are D and DV rounded up to 16,
//   values        [heads][PAGE][DVP]  of V_TYPE    with zeros after a row's last element
//   key scales    [heads][PAGE][2]    float32, only for int8 and fp8: element = code * [0] + [1]
//   value scales  [heads][PAGE][2]    likewise
//   centres       [heads][2][DP]      int8, only beside such keys: digits of centre = 256 * [0] + [1]
// Each head's block starts on a 256-byte boundary. Slots not in use hold anything, NaN included.
//
// A constant in a few channels, such as a key projection's bias, would use up the range of a key's codes. So a
// key may be stored as its difference from the page's centre, which is made from the page's first key. Its
// elements are then code * scale + offset + unit * centre, where the scale's last seven bits give the unit.
//
// Pages lie in segments, buffers of 32-bit words, of which a launch binds up to eight. A page is
// named by one int: its first word in its segment, plus the segment's number in the low three bits.

#define PAGE 64
#define DP ((D + 15) / 16 * 16)
#define DVP ((DV + 15) / 16 * 16)
#define QUANTISED(type) ((type) >= TYPE_I8)
#define SMALLEST_RANGE 1e-30f  // what a quantiser divides by for a row of zeros
#define K_WORDS (DP * TYPE_BYTES(K_TYPE) / 4)  // in a row
#define V_WORDS (DVP * TYPE_BYTES(V_TYPE) / 4)

// The first word, within the page's segment, of a head's row or of that row's scales.
INLINE int key_word(CONTEXT int page, int head, int slot) {
    return (page & ~7) + (head * PAGE + slot) * K_WORDS;
}
INLINE int value_word(CONTEXT int page, int head, int slot) {
    return (page & ~7) + p.kv_heads * PAGE * K_WORDS + (head * PAGE + slot) * V_WORDS;
}
INLINE int key_scale_word(CONTEXT int page, int head, int slot) {
    return (page & ~7) + p.kv_heads * PAGE * (K_WORDS + V_WORDS) + (head * PAGE + slot) * 2;
}
INLINE int value_scale_word(CONTEXT int page, int head, int slot) {
    return key_scale_word(PASS page, head, slot) + (QUANTISED(K_TYPE) ? p.kv_heads * PAGE * 2 : 0);
}

INLINE int centre_word(CONTEXT int page, int head, int digit) {
    return value_scale_word(PASS page, 0, 0) + (QUANTISED(V_TYPE) ? p.kv_heads * PAGE * 2 : 0) + (head * 2 + digit) * K_WORDS;
}

// A power of two, or 0 for a key that is stored whole.
#define UNIT_BITS 127u
INLINE float centre_unit(float scale) { return as_float((as_uint(scale) & UNIT_BITS) << 24); }

// Runs the macro ACTION(buffer) on the page's segment. Many loads in one ACTION share one branch.
#define IN_SEGMENT(page, ACTION)                                \
    if (!HAS(segment1) || ((page) & 7) == 0) { ACTION(segment0) }      \
    else if (!HAS(segment2) || ((page) & 7) == 1) { ACTION(segment1) } \
    else if (!HAS(segment3) || ((page) & 7) == 2) { ACTION(segment2) } \
    else if (!HAS(segment4) || ((page) & 7) == 3) { ACTION(segment3) } \
    else if (!HAS(segment5) || ((page) & 7) == 4) { ACTION(segment4) } \
    else if (!HAS(segment6) || ((page) & 7) == 5) { ACTION(segment5) } \
    else if (!HAS(segment7) || ((page) & 7) == 6) { ACTION(segment6) } \
    else { ACTION(segment7) }

#ifdef GLSL
#define PAGE_WORD_IN(segment) return LDW(segment, word);
#define PAGE_PAIR_IN(segment) return LDW2(segment, word);
#define PAGE_QUAD_IN(segment) return LDW4(segment, word);
uint page_word(int page, int word) { IN_SEGMENT(page, PAGE_WORD_IN) }
uint2 page_pair(int page, int word) { IN_SEGMENT(page, PAGE_PAIR_IN) }
uint4 page_quad(int page, int word) { IN_SEGMENT(page, PAGE_QUAD_IN) }
#else
#define SEGMENT_START(segment) start = (__global const uint*)ADDRESS(segment, 0);
INLINE __global const uint* segment_of(CONTEXT int page) {
    __global const uint* start;
    IN_SEGMENT(page, SEGMENT_START)
    return start;
}
INLINE uint page_word(CONTEXT int page, int word) { return segment_of(PASS page)[word]; }
INLINE uint2 page_pair(CONTEXT int page, int word) {
    return *(__global const uint2*)(segment_of(PASS page) + word);
}
INLINE uint4 page_quad(CONTEXT int page, int word) {
    return *(__global const uint4*)(segment_of(PASS page) + word);
}
#endif

// Elements i to i + 3 of the row that starts at `word`. Those of int8 and fp8 are codes, unscaled.
INLINE float4 row4(CONTEXT int type, int page, int word, int i) {
    if (type == TYPE_F32) return as_float4(page_quad(PASS page, word + i));
    if (QUANTISED(type)) return unpack_bytes(type, page_word(PASS page, word + i / 4));
    return unpack4(type, page_pair(PASS page, word + i / 2));
}

// Four elements of a centre, from a word of each digit.
INLINE float4 centre_of(uint leading, uint rest) {
#define CENTRE_AT(i) to_float(256 * (to_int(leading << (24 - 8 * i)) >> 24) + (to_int(rest << (24 - 8 * i)) >> 24))
    return make4(CENTRE_AT(0), CENTRE_AT(1), CENTRE_AT(2), CENTRE_AT(3));
}

// Elements i to i + 3 of a head's centre.
INLINE float4 centre4(CONTEXT int page, int head, int i) {
    const int word = centre_word(PASS page, head, 0) + i / 4;
    return centre_of(page_word(PASS page, word), page_word(PASS page, word + K_WORDS));
}

// The scale and offset at `word`; (1, 0) for a type that has none. The offset of fp8 is 0.
INLINE float2 row_scales(CONTEXT int type, int page, int word) {
    if (!QUANTISED(type)) return make2(1.0f, 0.0f);
    const uint2 bits = page_pair(PASS page, word);
    return make2(as_float(bits.x), as_float(bits.y));
}
