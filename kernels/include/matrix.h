// Matrix units: TILE x TILE tiles of 16-bit operands with float32 sums, each held by one subgroup.
// Vulkan reaches them through VK_KHR_cooperative_matrix, and NVIDIA's OpenCL through inline PTX.
//
// A kernel declares `matrix.features()` and the constant LAYOUT (see linattn/operators/matrix.py).
// Operands are float16, or bfloat16 if it also needs "bfloat". Whole subgroups make every call.
//
// Tiles lie in shared uint4 arrays, eight elements to a quad. `at` is the tile's first quad and
// `stride` the quads from one row to the next; an odd stride avoids bank conflicts.
//   LOAD_A(a, array, at, stride)      a[i][k] is row i, element k
//   LOAD_B(b, array, at, stride)      b[k][j] is row k, element j     LOAD_B_T: row j, element k
//   STORE_C(c, array, at, stride)     rounds c to the operand type; a barrier must precede a load
//   c = matrix_mad(a, b, c)           a b + c
//   c = matrix_fill(x)
//   ELEMENT(c, e)                     this lane's element e < ELEMENTS, to read or assign; unroll over e
//   matrix_row(e), matrix_column(e)   its place in the tile
//   ROW_SLOT(e)                       the lane's first element in the same row: indexes per-row values
//   row_max(x), row_sum(x)            over the ROW_LANES lanes that share this lane's rows
//   subgroup_largest(x)               of a uint, over the subgroup
//   any_lane(condition)               whether it holds anywhere in the subgroup
// matrix_operand.h turns an accumulator into an A operand.

#define ELEMENTS (TILE * TILE / SUBGROUP)
#define TILE_QUADS (TILE / 8)
#define LANE_ID (LOCAL_ID & (SUBGROUP - 1))

#ifdef HAS_BFLOAT
#define OPERAND_TYPE TYPE_BF16
#else
#define OPERAND_TYPE TYPE_F16
#endif

// An element's position is lane * ELEMENTS + e. Octal digits 0 to 3 of LAYOUT say which bits of the
// position make up its column, and digits 4 to 7 its row. Digit 8 is 1 if A operands lie the same way.
#define LAYOUT_DIGIT(i) ((LAYOUT >> (3 * (i))) & 7)
#define ROW_BITS (1 << LAYOUT_DIGIT(4) | 1 << LAYOUT_DIGIT(5) | 1 << LAYOUT_DIGIT(6) | 1 << LAYOUT_DIGIT(7))
#define ROW_SLOT(e) ((e) & ROW_BITS)
#define SPLITS_ROW(i) (1 + ((SUBGROUP - 1) * ELEMENTS >> LAYOUT_DIGIT(i) & 1))
#define ROW_LANES (SPLITS_ROW(0) * SPLITS_ROW(1) * SPLITS_ROW(2) * SPLITS_ROW(3))

// This has no loop, since NVIDIA's Vulkan compiler does not finish with some dozens of those in a row.
#define LAYOUT_BIT(position, digit, i) (((position) >> LAYOUT_DIGIT((digit) + (i)) & 1) << (i))
#define layout_index(position, digit) \
    (LAYOUT_BIT(position, digit, 0) | LAYOUT_BIT(position, digit, 1) | LAYOUT_BIT(position, digit, 2) | LAYOUT_BIT(position, digit, 3))

// A place is the lane's part plus the element's part, which folds into a constant.
#define LANE_ROW layout_index(LANE_ID * ELEMENTS, 4)
#define LANE_COLUMN layout_index(LANE_ID * ELEMENTS, 0)
#define ELEMENT_ROW(e) layout_index(e, 4)
#define ELEMENT_COLUMN(e) layout_index(e, 0)
INLINE int matrix_column(int e) { return LANE_COLUMN + ELEMENT_COLUMN(e); }
INLINE int matrix_row(int e) { return LANE_ROW + ELEMENT_ROW(e); }
#define EACH_ELEMENT EACH(e, ELEMENTS)

// Word a + b from a quad of a shared array on, where b is a constant and nothing carries out of the sum's last two bits.
// Each language's compilers fold b into the instruction only in their own form.
#ifdef GLSL
#define PLACED_WORD(array, quad, a, b) array[(quad) + ((a) >> 2) + ((b) >> 2)][((a) & 3) + ((b) & 3)]
#define PLACED_FLOAT PLACED_WORD
#else
#define PLACED_WORD(array, quad, a, b) (&QUAD_WORD(array, quad, a))[b]
#define PLACED_FLOAT(array, quad, a, b) (&QUAD_FLOAT(array, quad, a))[b]
#endif

INLINE float row_max(float x) {
    UNROLL for (int mask = 1; mask < SUBGROUP; mask *= 2)
        if ((ELEMENTS * mask & ROW_BITS) == 0) x = fmax(x, shuffle_xor(x, mask));
    return x;
}

INLINE float row_sum(float x) {
    UNROLL for (int mask = 1; mask < SUBGROUP; mask *= 2)
        if ((ELEMENTS * mask & ROW_BITS) == 0) x += shuffle_xor(x, mask);
    return x;
}

#ifdef GLSL

#extension GL_KHR_shader_subgroup_vote : require
#define any_lane subgroupAny
#define subgroup_largest subgroupMax
#define SUBGROUP_ID int(gl_SubgroupID)

#ifdef HAS_BFLOAT
#extension GL_EXT_bfloat16 : require
#define Operand bfloat16_t
#else
#define Operand float16_t
#endif

#define pack_operands(first, second) (OPERAND_TYPE == TYPE_F16 ? operand_halves(first, second) : pack2(OPERAND_TYPE, first, second))

#ifdef HAS_PIECES
#include "../../shaders/include/pieces.glsl"
#else
#define MatrixA coopmat<Operand, gl_ScopeSubgroup, TILE, TILE, gl_MatrixUseA>
#define MatrixB coopmat<Operand, gl_ScopeSubgroup, TILE, TILE, gl_MatrixUseB>
#define MatrixC coopmat<float, gl_ScopeSubgroup, TILE, TILE, gl_MatrixUseAccumulator>
#define ELEMENT(c, e) c[e]
#define OPERAND_ELEMENT ELEMENT
#define SPREAD_EVENLY(c) (c.length() == ELEMENTS)
#define OPERAND_SPREAD_EVENLY SPREAD_EVENLY
#define matrix_fill(x) MatrixC(x)
#define matrix_a_zero() MatrixA(Operand(0.0))
#define matrix_b_zero() MatrixB(Operand(0.0))
#define matrix_mad(a, b, c) coopMatMulAdd(a, b, c)

#define LOAD_A(a, array, at, stride) coopMatLoad(a, array, at, stride, gl_CooperativeMatrixLayoutRowMajor)
#define LOAD_B LOAD_A
#define LOAD_B_T(b, array, at, stride) coopMatLoad(b, array, at, stride, gl_CooperativeMatrixLayoutColumnMajor)
#endif

#else

#ifdef HAS_BFLOAT
#define PTX_OPERAND "bf16"
#else
#define PTX_OPERAND "f16"
#endif

#define SUBGROUP_ID (LOCAL_ID / SUBGROUP)

INLINE uint subgroup_largest(uint x) {
    asm volatile("redux.sync.max.u32 %0, %0, -1;" : "+r"(x));
    return x;
}

INLINE bool any_lane(bool condition) {
    uint found;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.any.pred p, p, -1; selp.u32 %0, 1, 0, p;}"
                 : "=r"(found) : "r"((uint)condition));
    return found != 0;
}

// Each word of an operand is an 8 x 8 block: top left, bottom left, top right, bottom right.
#define MatrixA uint4
#define MatrixB uint4
#define matrix_a_zero() ((uint4)(0u))
#define matrix_b_zero matrix_a_zero
typedef struct { float element[8]; } MatrixC;
#define ELEMENT(c, e) (c).element[e]

INLINE MatrixC matrix_fill(float x) {
    MatrixC c;
    UNROLL for (int e = 0; e < 8; e++) ELEMENT(c, e) = x;
    return c;
}

INLINE MatrixC matrix_mad(MatrixA a, MatrixB b, MatrixC c) {
    UNROLL for (int e = 0; e < 8; e += 4)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_OPERAND "." PTX_OPERAND ".f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(ELEMENT(c, e)), "+f"(ELEMENT(c, e + 1)), "+f"(ELEMENT(c, e + 2)), "+f"(ELEMENT(c, e + 3))
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(e ? b.z : b.x), "r"(e ? b.w : b.y));
    return c;
}

INLINE uint pack_operands(float first, float second) {
    uint word;
    asm("cvt.rn." PTX_OPERAND "x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
}

#define SHARED_ADDRESS(array, at) ((uint)(size_t)(array) + 16u * (uint)(at))

// Lanes 8n to 8n + 7 name the rows of word n. `across` swaps the second block with the third.
INLINE uint4 load_blocks(uint address, int stride, bool across, bool transposed) {
    const uint lane = LANE_ID;
    address += 16u * (across ? (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 : lane % 16 * stride + lane / 16);
    uint x, y, z, w;
    if (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address) : "memory");
    return make_uint4(x, y, z, w);
}

#define LOAD_A(a, array, at, stride) a = load_blocks(SHARED_ADDRESS(array, at), stride, false, false)
#define LOAD_B(b, array, at, stride) b = load_blocks(SHARED_ADDRESS(array, at), stride, false, true)
#define LOAD_B_T(b, array, at, stride) b = load_blocks(SHARED_ADDRESS(array, at), stride, true, false)

#endif

// The position bit that tells an even column from the odd one beside it.
#define PAIR_BIT (1 << LAYOUT_DIGIT(0))

// Element e and its right-hand neighbour as one word. It has a meaning only where e's column is even.
INLINE uint matrix_pair(MatrixC c, int e) {
    const float own = ELEMENT(c, e);
    if (PAIR_BIT < ELEMENTS) return pack_operands(own, ELEMENT(c, (e | PAIR_BIT) % ELEMENTS));
    return pack_operands(own, shuffle_xor(own, PAIR_BIT / ELEMENTS));
}

// Stores that word in its place, where it has a meaning.
#define PLACE_PAIR(pair, e, array, at, stride)                                                                   \
    {                                                                                                            \
        const uint pair_ = pair;                                                                                 \
        const int column_ = matrix_column(e);                                                                    \
        if (((LANE_ID * ELEMENTS | (e)) & PAIR_BIT) == 0)                                                        \
            QUAD_WORD(array, (at) + matrix_row(e) * (stride) + (column_ >> 3), column_ >> 1 & 3) = pair_;        \
    }

#define STORE_C(c, array, at, stride) EACH(e_, ELEMENTS) PLACE_PAIR(matrix_pair(c, e_), e_, array, at, stride)
