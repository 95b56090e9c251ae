// The triangular system of one chunk, shared by the portable and the matrix-unit kernels.
//
// Rows of q, k and v may be stored divided by factors nq, nk and nv (delta_prepare.cl). With
// u_i = nk_i w_i for what token i writes, D[i,j] = exp(G_i - G_j) and S the state before the chunk:
//   u   = M r,  r_i = beta_i nk_i (nv_i v_i - nk_i exp(G_i) k_i S)
//   M   = (I - A)^-1,  A[i,j] = -beta_i nk_i^2 (k_i . k_j) D[i,j] for j < i
//   out = scale nq_i (exp(G_i) q_i S + (P u)_i),  P[i,j] = (q_i . k_j) D[i,j] for j <= i
//   S'  = exp(G_last) S + sum of D[last,j] k_j (x) u_j
// D is a running product of decays: it has no cancellation, and a gate of -inf is just a zero.
//
//   stage           shared; first a slice of k and q at a time, each [CHUNK, PITCH], and then
//                   floats [2, CHUNK, CHUNK]: k_i . k_j and q_i . k_j, for j <= i
//   solved          [chunks, Hv, M or P, (high or low half, in float16), quad of i, CHUNK j, i within it]
//   weights         [chunks, Hv, CHUNK + 1, 4]: for each token, the multipliers of v and of k S in r,
//                   exp(G_i) and D[last,j]. The last row holds exp(G_last) in two parts.
//   output_factors  [chunks, Hv, CHUNK]: scale nq_i
// An invocation owns column j of M and P for one value head.

#include "../include/gates.h"
#include "../include/quads.h"
#include "../include/scaling.h"
#include "../include/spans.h"

#define SLICE_QUADS 4
#define PITCH (SLICE_QUADS + 1)  // odd, so that rows fall in different banks
#define SLICE_LOADS CEIL_DIV(2 * CHUNK * SLICE_QUADS, GROUP)

// Where this invocation's load n of a slice starts in `prepared`, whose heads are padded to `width`.
INLINE int slice_row(CONTEXT int n, int width, int value_width) {
    const int row = (n * GROUP + LOCAL_ID) / SLICE_QUADS, key_head = GROUP_ID % p.key_heads;
    const int token = GROUP_ID / p.key_heads * CHUNK + row % CHUNK;
    return token * (2 * p.key_heads * width + p.heads * value_width) + (row < CHUNK ? p.key_heads + key_head : key_head) * width;
}

// Puts slice `slice` of the rows that were loaded into `stage`, between barriers.
#define STAGE_SLICE(loaded, slice)                                                                        \
    BARRIER();                                                                                            \
    EACH(n, SLICE_LOADS) {                                                                                \
        const int item = n * GROUP + LOCAL_ID;                                                            \
        if (item < 2 * CHUNK * SLICE_QUADS)                                                               \
            stage[item / SLICE_QUADS * PITCH + item % SLICE_QUADS] = loaded[(slice) * SLICE_LOADS + n];   \
    }                                                                                                     \
    BARRIER();

INLINE void store_column(CONTEXT int matrix, int j, float column[CHUNK], float multiplier) {
    if (HAS(factors)) {
        UNROLL for (int i = 0; i + 8 <= CHUNK; i += 8) {
            const int at = (2 * matrix * CHUNK + i) * CHUNK + 8 * j;
            uint high[4], low[4];
            EACH(n, 4) {
                const float a = column[i + 2 * n] * multiplier, b = column[i + 2 * n + 1] * multiplier;
                high[n] = pack_halves(leading_bits(a), leading_bits(b));
                low[n] = pack_halves(a - leading_bits(a), b - leading_bits(b));
            }
            STW4(solved, at, make_uint4(high[0], high[1], high[2], high[3]));
            STW4(solved, at + CHUNK * CHUNK, make_uint4(low[0], low[1], low[2], low[3]));
        }
    } else {
        UNROLL for (int i = 0; i + 4 <= CHUNK; i += 4) {
            ST4(solved, (matrix * CHUNK + i) * CHUNK + 4 * j, make4(column[i], column[i + 1], column[i + 2], column[i + 3]));
        }
    }
}

// What an invocation reads of its token. It is loaded early, beside the rows of q and k.
struct Token {
    float gate, strength, nq, nk, nv;
};
#ifndef GLSL
typedef struct Token Token;
#endif

INLINE float factor_of(CONTEXT int head) {
    const int chunk = GROUP_ID / p.key_heads;
    return HAS(factors) ? LD(factors, (chunk * (2 * p.key_heads + p.heads) + head) * CHUNK + LOCAL_ID % CHUNK) : 1.0f;
}

INLINE bool is_idle(CONTEXT_ONLY) { return load_span(PASS GROUP_ID / p.key_heads).left == 0; }

// For the round that starts at the key head's value head `first`.
INLINE Token load_token(CONTEXT int first) {
    const Span span = load_span(PASS GROUP_ID / p.key_heads);
    const int sharing = p.heads / p.key_heads, key_head = GROUP_ID % p.key_heads, j = LOCAL_ID % CHUNK;
    const int head = key_head * sharing + min(first + LOCAL_ID / CHUNK, sharing - 1);
    const int at = (span.first + min(j, max(span.count, 1) - 1)) * p.heads + head;
    const float gate = HAS(g) ? LD(g, at) : 0.0f, strength = HAS(beta) ? LD(beta, at) : 1.0f;
    Token token;
    token.nq = factor_of(PASS key_head);
    token.nk = factor_of(PASS p.key_heads + key_head);
    token.nv = factor_of(PASS 2 * p.key_heads + head);
    token.gate = j < span.count ? floor_gate(gate) : 0.0f;
    token.strength = j < span.count ? strength : 0.0f;
    return token;
}

INLINE void solve_column(CONTEXT int unit, Token token) {
    const int j = LOCAL_ID % CHUNK, tokens = LOCAL_ID - j;
    float column[CHUNK], faded[CHUNK];  // faded[l] = M[l,j] D[i,l]
    float largest = 1.0f;
    EACH(i, CHUNK) {
        const float4 turn = steps[tokens + i];
        float sum = 0.0f;
        // With `l < i` as the loop's bound, compilers keep the arrays in memory.
        EACH(n, CHUNK / 4) if (4 * n < i) {
            const float4 products = as_float4(stage[i * (CHUNK / 4) + n]);
            EACH(l, 4) if (4 * n + l < i) {
                faded[4 * n + l] *= turn.x;
                sum = fma(part4(products, l), faded[4 * n + l], sum);
            }
        }
        column[i] = faded[i] = i == j ? 1.0f : -turn.y * sum;
        largest = fmax(largest, fabs(column[i]));
    }
    const float2 scaling = HAS(factors) ? power_scaling(largest, -1) : make2(1.0f, 1.0f);
    store_column(PASS 2 * unit, j, column, scaling.x);

    float until = 1.0f, since = 1.0f, total = 0.0f;  // exp(G_j), D[i,j] and G_last
    EACH(i, CHUNK) {
        const float4 turn = steps[tokens + i];
        if (i <= j) until *= turn.x;
        else since *= turn.x;
        total += turn.z;
        column[i] = i >= j ? as_float(QUAD_WORD(stage, (CHUNK + i) * (CHUNK / 4), j)) * since : 0.0f;
    }
    store_column(PASS 2 * unit + 1, j, column, 1.0f);

    const float of_value = token.strength * token.nk * token.nv * scaling.y;
    const float of_state = -steps[LOCAL_ID].y * until * scaling.y;
    ST4(weights, 4 * (unit * (CHUNK + 1) + j), make4(of_value, of_state, until, since));
    ST(output_factors, unit * CHUNK + j, p.scale * token.nq);
    const float2 decay = decay_of(total);
    if (j == 0) ST4(weights, 4 * (unit * (CHUNK + 1) + CHUNK), make4(decay.x, decay.y, 0.0f, 0.0f));
}

// Solves the group's chunk for every value head of its key head, given load_token(0). It begins
// with the barrier that the products need.
INLINE void solve_heads(CONTEXT Token token) {
    const int sharing = p.heads / p.key_heads;
    NO_UNROLL for (int first = 0; first < sharing; first += GROUP / CHUNK) {
        const int offset = first + LOCAL_ID / CHUNK;
        if (first > 0) token = load_token(PASS first);
        steps[LOCAL_ID] = make4(gate_exp(token.gate), DELTA != 0 ? token.strength * token.nk * token.nk : 0.0f, token.gate, 0.0f);
        BARRIER();
        if (offset < sharing) solve_column(PASS GROUP_ID * sharing + offset, token);
        BARRIER();
    }
}
