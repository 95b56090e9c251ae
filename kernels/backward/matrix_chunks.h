// The backward pass of the gated delta rule on matrix units: what its kernels hand on. The formulas are those of
// chunks.h, with one gate for each head. The scans take STEP tokens at a time, and keep S and dS for each chunk of two steps.
//
// In a step, one matrix N = -(I + A beta)^-1 A solves the triangular systems of both directions:
//
//   r  = x + N   (beta x),  where x = v - a k S
//   dw = y + N^T (beta y),  where y = b k dS + P^T do
//
// Whatever is float16 has been divided by a power of two, its `power`, so that no size overflows or vanishes.
// Rows of q and k are the inputs' own bits, and each has a factor that gives the true row, after the norm.
// Past a chunk's tokens, rows and beta are 0.
//
//   rows      float16, [key unit, q or k, CHUNK, K], below 8
//   factors   [key unit, q or k, CHUNK, 2]: the row's factor, and 1 / its input's norm
//   matrices  float16, [unit, step, N or P, high or low half, tile with j <= i, eighth of i, TILE j, i within it]
//   weights   quads, [unit, step, direction, STEP + 1]. A token has the multipliers of its row of k where it reads
//             the state, of x or y, of r or dw where k writes it, and of do where q writes it. The last quad has
//             the step's decay and the powers of N and P.
//   gates     quads, [unit, CHUNK]: the sum of the step's gates up to the token, in two parts; beta; and the gate
//   columns   float16, [unit, r or dw, CHUNK, V]
//   states    float16, [unit, S or dS, tile of V, eighth of K, TILE columns, row within the eighth]
//   powers    [unit, tile of V, 8]: those of r, dw and do in each step, and of S and dS

#include "../include/gates.h"
#include "../include/items.h"
#include "../include/matrix_scaling.h"
#include "heads.h"

#define STEPS 2
#define CHUNK (STEPS * STEP)
#define KEY_QUADS (K / 8)
#define QUERIES 0
#define KEYS 1

// Of two kinds of tokens, i and j, only the tiles with j <= i are kept.
#define TRIANGLE(tokens) ((tokens) / TILE * ((tokens) / TILE + 1) / 2)
#define IN_TRIANGLE(i, j) ((i) * ((i) + 1) / 2 + (j))
#define MATRIX_TILE(kind, is_low, i, j) ((2 * (kind) + (is_low)) * TRIANGLE(STEP) + IN_TRIANGLE(i, j))
#define MATRIX_QUADS (2 * TRIANGLE(STEP) * TILE * TILE_QUADS)  // of N, or of P
#define OF_N 0
#define OF_P 1

#define ROW_AT(key_unit, which, t) ((((key_unit) * 2 + (which)) * CHUNK + (t)) * K)
#define FACTORS_AT(key_unit, which, t) ((((key_unit) * 2 + (which)) * CHUNK + (t)) * 2)
#define MATRICES_AT(unit, step) (((unit) * STEPS + (step)) * 2 * MATRIX_QUADS * 8)
#define WEIGHTS_AT(unit, step, direction, t) (((((unit) * STEPS + (step)) * 2 + (direction)) * (STEP + 1) + (t)) * 4)
#define GATES_AT(unit, t) (((unit) * CHUNK + (t)) * 4)
#define COLUMNS_AT(unit, direction, t) ((((unit) * 2 + (direction)) * CHUNK + (t)) * V)
#define STATE_AT(unit, direction, column) ((((unit) * 2 + (direction)) * V + (column)) * K)
#define POWERS_AT(unit, column) (((unit) * (V / TILE) + (column) / TILE) * 8)
#define COLUMNS_POWER(direction, step) (2 * (direction) + (step))
#define OUTPUT_POWER(step) (4 + (step))
#define STATE_POWER(direction) (6 + (direction))

// lavapipe, which alone has tiles of 8, would take minutes to compile these kernels unrolled. So there a loop steps
// by a number that is 1, but not known to be.
#ifdef GLSL
#undef EACH
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i += 1 + to_int(TILE == 8) * (p.groups >> 31))
#endif

// Whether element e is in an even column, and so leads the word that it shares with its neighbour.
#define LEADS_PAIR(e) (PAIR_BIT < ELEMENTS ? ((e) & PAIR_BIT) == 0 : (LANE_ID * ELEMENTS & PAIR_BIT) == 0)

// Operands are brought to this power of two, unless their sums need more room.
#define OPERAND_EXPONENT 9

// The decay between two tokens, from their sums of gates. The coarse parts are exact, so a closed gate before both
// costs no digits, and one between them gives exactly 0.
INLINE float decay_between(float2 later, float2 earlier) {
    return fast_exp2(((later.x - earlier.x) + (later.y - earlier.y)) * LOG2_E);
}

// The words of a quad as floats.
INLINE float4 first_four(int type, uint4 quad) { return unpack4(type, make_uint2(quad.x, quad.y)); }
INLINE float4 last_four(int type, uint4 quad) { return unpack4(type, make_uint2(quad.z, quad.w)); }

INLINE uint4 operand_quad(float4 first, float4 last) {
    return make_uint4(operand_halves(first.x, first.y), operand_halves(first.z, first.w),
                      operand_halves(last.x, last.y), operand_halves(last.z, last.w));
}
