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
#define matrix_mad(a, b, c) multiplied(shuffled, a, b, c)
INLINE MatrixC multiplied(__local uint* lanes, MatrixA a, MatrixB b, MatrixC c) {
    vstore4(a, 2 * LOCAL_ID, lanes);
    vstore4(b, 2 * LOCAL_ID + 1, lanes);
    BARRIER();
    lanes += 8 * SUBGROUP * SUBGROUP_ID;
    for (int e = 0; e < 8; e++) for (int t = 0; t < 4; t++) for (int block = 0; block < 2; block++) {
        const uint row = lanes[8 * (LANE_ID / 4 * 4 + t) + e / 2 % 2 + 2 * block];
        const uint column = lanes[8 * (4 * (LANE_ID % 4 * 2 + e % 2) + t) + 4 + e / 4 * 2 + block];
        ELEMENT(c, e) += dot(unpack2(OPERAND_TYPE, row), unpack2(OPERAND_TYPE, column));
    }
    BARRIER();
    return c;
}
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
    # No kernel that runs here calls these.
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
