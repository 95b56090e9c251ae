// NVIDIA's 16 x 8 matrix product on a subgroup's registers. Lane 4 g + t has, in each word, two
// operands that are neighbours along the depth:
//   a   rows g, g + 8, g, g + 8 at depths 2 t, 2 t, 2 t + 8, 2 t + 8
//   b   column g at depths 2 t and 2 t + 8
//   c   row g, columns 2 t and 2 t + 1; then row g + 8
// Operands are of `type`: float16 or, with the feature "bfloat", bfloat16.

#include "../include/matrix.h"

#ifdef GLSL
// Vulkan has only square tiles for every type, so the right half of the result is dropped. A lane's second or
// third pair of B is in the left half, and the other pair is not, so both are given the same word.
#define MMA_WORDS(Element, element_of)                                                               \
    {                                                                                                \
        coopmat<Element, gl_ScopeSubgroup, TILE, TILE, gl_MatrixUseA> left;                          \
        coopmat<Element, gl_ScopeSubgroup, TILE, TILE, gl_MatrixUseB> right;                         \
        EACH(e, 8) left[e] = element_of(a[layout_index(e, 4) / 8 + layout_index(e, 0) / 4], e % 2);  \
        EACH(e, 8) right[e] = element_of(b[e / 2 % 3 == 0 ? 0 : 1], e % 2);                          \
        sums = coopMatMulAdd(left, right, sums);                                                     \
    }
#define HALF_OF(word, i) unpackFloat2x16(word)[i]
#define BFLOAT_OF(word, i) bfloat16_t(unpack2(TYPE_BF16, word)[i])
#define LEFT_ELEMENT(i) ((i) % 2 | (i) / 2 << LAYOUT_DIGIT(7))

float4 mma_words(int type, uint4 a, uint2 b, float4 c) {
    MatrixC sums = matrix_fill(0.0f);
    EACH(i, 4) sums[LEFT_ELEMENT(i)] = c[i];
    if (type == TYPE_F16) MMA_WORDS(float16_t, HALF_OF)
#ifdef HAS_BFLOAT
    else MMA_WORDS(bfloat16_t, BFLOAT_OF)
#endif
    EACH(i, 4) c[i] = sums[LEFT_ELEMENT(i)];
    return c;
}
#define pack_words(type, first, second) (type == TYPE_F16 ? operand_halves(first, second) : pack2(TYPE_BF16, first, second))
#else
#define MMA_WORDS(shape, sum, x, y, z, w)                                                          \
    asm volatile("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : sum(x), sum(y), sum(z), sum(w) : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s1))

INLINE float4 mma_words(int type, uint4 a, uint2 b, float4 c) {
    float x = c.x, y = c.y, z = c.z, w = c.w;
    if (type == TYPE_F16) MMA_WORDS("m16n8k16.row.col.f32.f16.f16.f32", "+f", x, y, z, w);
    else MMA_WORDS("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", x, y, z, w);
    return make4(x, y, z, w);
}

// The same with four signed bytes in each word, and so twice the depth.
INLINE int4 mma_bytes(uint4 a, uint2 b, int4 c) {
    int x = c.x, y = c.y, z = c.z, w = c.w;
    MMA_WORDS("m16n8k32.row.col.s32.s8.s8.s32", "+r", x, y, z, w);
    return (int4)(x, y, z, w);
}

INLINE uint pack_words(int type, float first, float second) {
    if (type == TYPE_F16) return pack_halves(first, second);
    uint word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
}
#endif

// Over the four lanes that share a row.
INLINE float quad_max(CONTEXT float x) {
    x = fmax(x, shuffle_xor(x, 1));
    return fmax(x, shuffle_xor(x, 2));
}
INLINE float quad_sum(CONTEXT float x) {
    x += shuffle_xor(x, 1);
    return x + shuffle_xor(x, 2);
}
