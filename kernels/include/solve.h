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
//   gram    shared, [2, CHUNK, CHUNK]: k_i . k_j, then q_i . k_j, for j <= i
//   solved  [chunks, Hv, M or P, (high or low half, in float16), CHUNK j, CHUNK i]
//   weights [chunks, Hv, CHUNK + 1, 4]: for each token, the multipliers of v and of k S in r, that
//           of the output, and D[last,j]. exp(G_i), for q S, is in `reach` [chunks, Hv, CHUNK].
//           The last row holds exp(G_last) in two parts.
// An invocation owns column j of M and P for one value head.

#include "gates.h"
#include "quads.h"
#include "scaling.h"
#include "spans.h"

INLINE void store_column(CONTEXT int matrix, int j, float column[CHUNK], float multiplier) {
    const int at = (matrix * (HAS(factors) ? 2 : 1) * CHUNK + j) * CHUNK;
    if (HAS(factors)) {
        UNROLL for (int i = 0; i + 8 <= CHUNK; i += 8) {
            uint high[4], low[4];
            UNROLL for (int n = 0; n < 4; n++) {
                const float a = column[i + 2 * n] * multiplier, b = column[i + 2 * n + 1] * multiplier;
                high[n] = pack_halves(leading_bits(a), leading_bits(b));
                low[n] = pack_halves(a - leading_bits(a), b - leading_bits(b));
            }
            STW4(solved, at + i, make_uint4(high[0], high[1], high[2], high[3]));
            STW4(solved, at + CHUNK * CHUNK + i, make_uint4(low[0], low[1], low[2], low[3]));
        }
    } else {
        UNROLL for (int i = 0; i + 4 <= CHUNK; i += 4) {
            ST4(solved, at + i, make4(column[i], column[i + 1], column[i + 2], column[i + 3]));
        }
    }
}

INLINE float factor_of(CONTEXT Span span, int head, int j) {
    return HAS(factors) ? LD(factors, (span.chunk * (2 * p.key_heads + p.heads) + head) * CHUNK + j) : 1.0f;
}

INLINE void solve_column(CONTEXT Span span, int key_head, int head, float strength, float nk) {
    const int j = LOCAL_ID % CHUNK, tokens = LOCAL_ID - j, unit = span.chunk * p.heads + head;
    float column[CHUNK], faded[CHUNK];  // faded[l] = M[l,j] D[i,l]
    float largest = 1.0f;
    UNROLL for (int i = 0; i < CHUNK; i++) {
        const float4 token = steps[tokens + i];
        float sum = 0.0f;
        // With `l < i` as the loop's bound, compilers keep the arrays in memory.
        UNROLL for (int l = 0; l < CHUNK; l++) {
            if (l < i) {
                faded[l] *= token.x;
                sum = fma(gram[i * CHUNK + l], faded[l], sum);
            }
        }
        column[i] = faded[i] = i == j ? 1.0f : -token.y * sum;
        largest = fmax(largest, fabs(column[i]));
    }
    const float2 scaling = HAS(factors) ? power_scaling(largest, -1) : make2(1.0f, 1.0f);
    store_column(PASS 2 * unit, j, column, scaling.x);

    float until = 1.0f, since = 1.0f, total = 0.0f;  // exp(G_j), D[i,j] and G_last
    UNROLL for (int i = 0; i < CHUNK; i++) {
        const float4 token = steps[tokens + i];
        if (i <= j) until *= token.x;
        else since *= token.x;
        total += token.z;
        column[i] = i >= j ? gram[(CHUNK + i) * CHUNK + j] * since : 0.0f;
    }
    store_column(PASS 2 * unit + 1, j, column, 1.0f);

    const float of_value = strength * nk * factor_of(PASS span, 2 * p.key_heads + head, j) * scaling.y;
    const float of_state = -steps[LOCAL_ID].y * until * scaling.y;
    ST4(weights, 4 * (unit * (CHUNK + 1) + j), make4(of_value, of_state, p.scale * factor_of(PASS span, key_head, j), since));
    ST(reach, unit * CHUNK + j, until);
    const float2 decay = decay_of(total);
    if (j == 0) ST4(weights, 4 * (unit * (CHUNK + 1) + CHUNK), make4(decay.x, decay.y, 0.0f, 0.0f));
}

// Solves the chunk for every value head of a key head. It begins with the barrier that `gram` needs.
INLINE void solve_heads(CONTEXT Span span, int key_head) {
    const int sharing = p.heads / p.key_heads, j = LOCAL_ID % CHUNK;
    const float nk = factor_of(PASS span, p.key_heads + key_head, j);
    for (int first = 0; first < sharing; first += GROUP / CHUNK) {
        const int offset = first + LOCAL_ID / CHUNK, head = key_head * sharing + offset;
        const bool real = offset < sharing && j < span.count;
        const int at = (span.first + j) * p.heads + head;
        const float gate = real && HAS(g) ? floor_gate(LD(g, at)) : 0.0f;
        const float strength = !real ? 0.0f : HAS(beta) ? LD(beta, at) : 1.0f;
        steps[LOCAL_ID] = make4(gate_exp(gate), HAS(beta) ? strength * nk * nk : 0.0f, gate, 0.0f);
        BARRIER();
        if (offset < sharing) solve_column(PASS span, key_head, head, strength, nk);
        BARRIER();
    }
}
