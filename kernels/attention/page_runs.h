// Runs: eight adjacent elements of a cached row. A kernel first loads all its runs, inside one
// FROM_PAGE, and decodes them afterwards, so that the loads are in flight together.

#include "attention.h"

// float32 fills both quads and 16-bit types the first. int8 and fp8 have codes, codes, scale and offset
// there, and for a key each digit of the centre in two words of the second.
struct Run {
    uint4 low, high;
};

// FROM_PAGE runs the macro ACTION(segment), in which `segment` serves LOAD_KEY_RUN. FROM_VALUES is for LOAD_VALUE_RUN.
#define FROM_VALUES(page, ACTION) FROM_PAGE((page) | IN_PLACE, ACTION)
#ifdef GLSL
#define FROM_PAGE IN_SEGMENT
#define RUN_PAIR LDW2
#define RUN_QUAD LDW4
#else
typedef struct Run Run;
#define FROM_PAGE(page, ACTION) { __global const uint* words_ = segment_of(PASS page); ACTION(words_) }
#define RUN_PAIR(segment, word) (*(__global const uint2*)(segment + (word)))
#define RUN_QUAD(segment, word) (*(__global const uint4*)(segment + (word)))
#endif

#define LOAD_RUN(run, segment, type, row_word, scale_word, index)                                       \
    if (QUANTISED(type)) {                                                                              \
        const uint2 codes_ = RUN_PAIR(segment, row_word + 2 * (index)), scales_ = RUN_PAIR(segment, scale_word); \
        run.low = make_uint4(codes_.x, codes_.y, scales_.x, scales_.y);                                 \
    } else {                                                                                            \
        run.low = RUN_QUAD(segment, row_word + 2 * TYPE_BYTES(type) * (index));                             \
        if (type == TYPE_F32) run.high = RUN_QUAD(segment, row_word + 8 * (index) + 4);                     \
    }

// Elements 8 * index on of the key or value in a slot of `page`, for the head of the tile `t`.
#define LOAD_KEY_RUN(run, segment, page, slot, index)                                                           \
    LOAD_RUN(run, segment, K_TYPE, key_at(PASS t, page, slot), key_scale_word(PASS page, t.head, slot), index)  \
    if (QUANTISED(K_TYPE)) {                                                                                    \
        run.high.xy = RUN_PAIR(segment, centre_word(PASS page, t.head, 0) + 2 * (index));                       \
        run.high.zw = RUN_PAIR(segment, centre_word(PASS page, t.head, 1) + 2 * (index));                       \
    }
#define LOAD_VALUE_RUN(run, segment, page, slot, index) \
    LOAD_RUN(run, segment, V_TYPE, value_at(PASS t, page, slot), value_scale_word(PASS page, t.head, slot), index)

// `unpack_bytes` without its integer-to-float conversions, which GPUs run at an eighth of the rate.
INLINE float4 codes4(int type, uint word) {
    if (type == TYPE_I8) {
        const uint bytes = word ^ 0x80808080u, base = 0x4b000000u;  // 2^23, whose last bit is worth 1
        return make4(as_float(base | (bytes & 255u)), as_float(base | (bytes >> 8 & 255u)),
                     as_float(base | (bytes >> 16 & 255u)), as_float(base | bytes >> 24)) - 8388736.0f;
    }
    // An e4m3 code, moved into a float16's fields, is 1/256 of its value.
    const float2 even = unpack_halves((word << 8 & 0x80008000u) | (word << 7 & 0x3f803f80u));
    const float2 odd = unpack_halves((word & 0x80008000u) | (word >> 1 & 0x3f803f80u));
    return make4(even.x, odd.x, even.y, odd.y) * 256.0f;
}

// The run's first four elements if `part` is 0, else its last four.
INLINE float4 run4(int type, Run run, int part) {
    if (type == TYPE_F32) return as_float4(part == 0 ? run.low : run.high);
    if (!QUANTISED(type)) return unpack4(type, part == 0 ? run.low.xy : run.low.zw);
    const uint word = part == 0 ? run.low.x : run.low.y;
#if defined(GLSL) && !defined(HAS_MATRIX)  // PRECISE would be a slow call in Metal
    const float4 codes = type == TYPE_I8 ? unpack_bytes(type, word) : codes4(type, word);
#else
    // Without PRECISE a compiler may fold the 2^23 into the offset, and lose the code to rounding.
    PRECISE const float4 codes = codes4(type, word);
#endif
    return codes * as_float(run.low.z) + as_float(run.low.w);
}
#define value4(run, part) run4(V_TYPE, run, part)

// `first` is any run of the same page and columns. Its centre is then decoded once for all of them.
INLINE float4 key4(Run run, Run first, int part) {
    if (!QUANTISED(K_TYPE)) return run4(K_TYPE, run, part);
    const float4 centre = centre_of(word_of(first.high, part), word_of(first.high, 2 + part));
    return centre_unit(as_float(run.low.z)) * centre + run4(K_TYPE, run, part);
}

// Of eight 16-bit floats. Adding 1 to an exponent of all ones carries into the sign's place.
INLINE bool halves_are_finite(int type, uint4 quad) {
    const uint exponents = type == TYPE_F16 ? 0x7c007c00u : 0x7f807f80u;
    const uint4 carries = (quad & exponents) + (0x80008000u - exponents);
    return ((carries.x | carries.y | carries.z | carries.w) & 0x80008000u) == 0u;
}

// GROUP / runs invocations work on one row of `runs` runs each, and so on down `rows` rows.
// FOR_RUNS gives its body `i`, below RUNS_EACH, and the `row` and `index` of the invocation's run.
#define RUNS_EACH(rows, runs) (((rows) + GROUP / (runs) - 1) / (GROUP / (runs)))
#define FOR_RUNS(rows, runs)                                                                          \
    UNROLL for (int i = 0, index = to_int(to_uint(LOCAL_ID) % to_uint(runs)),                         \
                    row = to_int(to_uint(LOCAL_ID) / to_uint(runs));                                  \
                i < RUNS_EACH(rows, runs); i++, row += GROUP / (runs))                                \
        if ((GROUP % (runs) == 0 || LOCAL_ID < GROUP / (runs) * (runs)) && ((rows) % (GROUP / (runs)) == 0 || row < (rows)))
