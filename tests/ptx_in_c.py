"""OpenCL C in place of the kernels' inline PTX, so that they run on any driver.

Lanes exchange values through shared memory, and Oclgrind reports a call that only some of a group make.
"""

import re

from linattn.runtime import sources

SHUFFLES = """
INLINE float exchanged(__local uint* lanes, float x, int from) {
    lanes[LOCAL_ID] = as_uint(x);
    BARRIER();
    x = from >= 0 && from < SUBGROUP ? as_float(lanes[LOCAL_ID / SUBGROUP * SUBGROUP + from]) : NAN;
    BARRIER();
    return x;
}
#define shuffle_xor(x, mask) exchanged(shuffled, x, LOCAL_ID % SUBGROUP ^ (mask))
#define SUBGROUP_BARRIER() BARRIER()
"""

DOT = """
#define BYTE(word, i) ((int)((word) << (24 - 8 * (i))) >> 24)
INLINE int dot_bytes(uint a, uint b, int sum) {
    for (int i = 0; i < 4; i++) sum += BYTE(a, i) * BYTE(b, i);
    return sum;
}
"""

HALVES = """
INLINE uint rounded(float2 x) { return pack_halves(x.x, x.y); }
#define subtract_halves(a, b) rounded(unpack_halves(a) - unpack_halves(b))
#define fma_halves(a, b, c) rounded(unpack_halves(a) * unpack_halves(b) + unpack_halves(c))
"""

# Lane 4 r + t has row r of each 8 x 8 block, and its columns 2 t and 2 t + 1.
MMA = """
#define pack_operands(first, second) pack2(OPERAND_TYPE, first, second)
#define BLOCK(array, at, stride, down, across) \\
    QUAD_WORD(array, (at) + (8 * down + LANE_ID / 4) * (stride) + across, LANE_ID % 4)
#define LOAD_B_T(b, ...) \\
    b = make_uint4(BLOCK(__VA_ARGS__, 0, 0), BLOCK(__VA_ARGS__, 0, 1), \\
                   BLOCK(__VA_ARGS__, 1, 0), BLOCK(__VA_ARGS__, 1, 1))
#define LOAD_A(a, ...) { LOAD_B_T(a, __VA_ARGS__); a = a.xzyw; }
#define HALF_AT(array, at, stride, row, column) \\
    (QUAD_WORD(array, (at) + (row) * (stride), (column) / 2) >> (column) % 2 * 16 & 0xffffu)
#define DOWN_PAIR(array, at, stride, down, across) \\
    (HALF_AT(array, at, stride, 8 * down + LANE_ID % 4 * 2, 8 * across + LANE_ID / 4) | \\
     HALF_AT(array, at, stride, 8 * down + LANE_ID % 4 * 2 + 1, 8 * across + LANE_ID / 4) << 16)
#define LOAD_B(b, ...) \\
    b = make_uint4(DOWN_PAIR(__VA_ARGS__, 0, 0), DOWN_PAIR(__VA_ARGS__, 1, 0), \\
                   DOWN_PAIR(__VA_ARGS__, 0, 1), DOWN_PAIR(__VA_ARGS__, 1, 1))
#define any_lane(condition) true
#define subgroup_largest(x) (x)  // of a number that all lanes have
#define matrix_pair(c, e) pack_operands(ELEMENT(c, e), ELEMENT(c, (e) | 1))
#define row_max(x) fmax(fmax(x, shuffle_xor(x, 1)), fmax(shuffle_xor(x, 2), shuffle_xor(x, 3)))
#define row_sum(x) ((x + shuffle_xor(x, 1)) + (shuffle_xor(x, 2) + shuffle_xor(x, 3)))
#define matrix_mad(a, b, c) multiplied(shuffled, OPERAND_TYPE, 8, a, b, c)
INLINE MatrixC multiplied(__local uint* lanes, int type, int elements, MatrixA a, MatrixB b, MatrixC c) {
    vstore4(a, 2 * LOCAL_ID, lanes);
    vstore4(b, 2 * LOCAL_ID + 1, lanes);
    BARRIER();
    lanes += 8 * SUBGROUP * SUBGROUP_ID;
    for (int e = 0; e < elements; e++) for (int t = 0; t < 4; t++) for (int block = 0; block < 2; block++) {
        const uint row = lanes[8 * (LANE_ID / 4 * 4 + t) + e / 2 % 2 + 2 * block];
        const uint column = lanes[8 * (4 * (LANE_ID % 4 * 2 + e % 2) + t) + 4 + e / 4 * 2 + block];
        if (type == TYPE_I8) ELEMENT(c, e) += dot(unpack_bytes(type, row), unpack_bytes(type, column));
        else ELEMENT(c, e) += dot(unpack2(type, row), unpack2(type, column));
    }
    BARRIER();
    return c;
}
"""

WORDS = """
#define pack_words pack2
#define mma_words(type, a, b, c) left_half(shuffled, type, a, b, c)
#define mma_bytes(a, b, c) ((c) + convert_int4(left_half(shuffled, TYPE_I8, a, b, 0.0f)))
INLINE float4 left_half(__local uint* lanes, int type, uint4 a, uint2 b, float4 c) {
    const MatrixC given = {{c.x, c.y, c.z, c.w}}, sums = multiplied(lanes, type, 4, a, b.xyxy, given);
    return make4(ELEMENT(sums, 0), ELEMENT(sums, 1), ELEMENT(sums, 2), ELEMENT(sums, 3));
}
"""

# Copies and products end at once, so this shows a slot that is filled too early, but not one read too early.
WARPGROUP = """
#define FIRST_PANEL 0
#define PANEL_QUAD(at, row) stage[((at) + 8 * (row)) ^ (row) % 8]
#define SUM_COLUMN(e) ((e) / 4 * 8 + LANE_ID % 4 * 2 + (e) % 2)
INLINE float16 floats_of(ushort16 bits, int type) {
    return type == TYPE_F16 ? vload_half16(0, (half*)&bits) : as_float16(convert_uint16(bits) << 16);
}
INLINE float dot16(float16 a, float16 b) {
    return dot(a.lo.lo, b.lo.lo) + dot(a.lo.hi, b.lo.hi) + dot(a.hi.lo, b.hi.lo) + dot(a.hi.hi, b.hi.hi);
}
#define PANEL_ROW(at, row) \\
    floats_of(as_ushort16((uint8)(PANEL_QUAD(at, row), PANEL_QUAD(at + 1, row))), q_type)
INLINE void multiply_panels(CONTEXT float* c, int a, int b, bool adds) {
    const int row = SUBGROUP_ID % 4 * 16 + LANE_ID / 4;
    const float16 rows[2] = {PANEL_ROW(a, row), PANEL_ROW(a, row + 8)};
    for (int e = 0; e < 32; e++)
        c[e] = (adds ? c[e] : 0.0f) + dot16(rows[e / 2 % 2], PANEL_ROW(b, SUM_COLUMN(e)));
}
INLINE void multiply_words(CONTEXT float* c, const uint* a, int b) {
    vstore4(vload4(0, a), LOCAL_ID, shuffled);
    BARRIER();
    const uint16 words = vload16(LOCAL_ID / 4, shuffled);
    const float16 top = floats_of(as_ushort16(words.s048c26ae), q_type);
    const float16 bottom = floats_of(as_ushort16(words.s159d37bf), q_type);
    for (int tile = 0; tile < 8; tile++) {
        uint pairs[16];
        for (int i = 0; i < 16; i++) pairs[i] = QUAD_WORD(stage, (b + 8 * i + tile) ^ i % 8, LANE_ID % 4);
        const uint16 both = vload16(0, pairs);
        for (int odd = 0; odd < 2; odd++) {
            const float16 column = floats_of(convert_ushort16(both >> 16 * odd & 0xffffu), q_type);
            c[4 * tile + odd] += dot16(top, column);
            c[4 * tile + 2 + odd] += dot16(bottom, column);
        }
    }
    BARRIER();
}
#define START_COPY(at, source, wanted) stage[at] = (wanted) ? vload4(0, (__global const uint*)(source)) : 0u
#define USE_WARPGROUPS()
#define BEGIN_PRODUCTS()
#define END_PRODUCTS()
#define AWAIT_PRODUCTS()
#define PUBLISH_STORES()
#define AWAIT_COPIES()
#define PIN(x)
#define PIN_WORD(x)
"""

COPIES = """
#define FETCH_X(k, ahead) EACH_OF_X(k, ahead) stage[place] = LDW4(x, at); }
#define LAND_X()
"""

REPLACEMENTS = (
    (r"(?s)(?<=#define LOADS_EARLY true\n).*?(?=#endif)", COPIES),
    (r"(?s)(?<=#ifdef HAS_SUBGROUP\n)[^#]*shfl\.sync.*?(?=#endif)", SHUFFLES),
    (r"(?s)INLINE int dot_bytes.*?\n}", DOT),
    (r"(?s)#elif defined\(cl_khr_fp16\).*?(?=#endif)", "#else" + HALVES),
    (r"(?s)INLINE MatrixC matrix_mad.*?(?=#endif)", MMA),
    (r"(?s)#define MMA_WORDS\(shape.*?(?=#endif)", WORDS),
    (r"(?s)#define FIRST_PANEL.*?#define AWAIT_COPIES[^\n]*", WARPGROUP),
    # These are macros above, or no kernel that runs here calls them.
    (r"(?s)INLINE \w+ (row_max|row_sum|subgroup_largest|any_lane|matrix_pair)\(.*?\n}", ""),
    (r"#define KERNEL_SHARED .*", r"\g<0> __local uint shuffled[8 * GROUP];"),
    (r"#define CONTEXT_PARAMETERS .*", r"\g<0>, __local uint* shuffled"),
    (r"#define CONTEXT_ARGUMENTS .*", r"\g<0>, shuffled"),
)


def opencl_source(*arguments, source=sources.opencl_source):
    text = source(*arguments)
    for pattern, replacement in REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text
