// Solves a chunk's triangular system (solved.h), given the products of its rows. A work-group owns up to
// TAKEN value heads of one key head, and an invocation column j of M and O for one of them.
//
//   stage  shared, floats [2, CHUNK, CHUNK]: k_i . k_j and q_i . k_j, for j <= i

#include "../include/gates.h"
#include "../include/journal.h"
#include "../include/scaling.h"
#include "solved.h"

#define TAKEN (BY_ROW != 0 ? 1 : GROUP / CHUNK)
#define SHARING (p.heads / p.key_heads)
#define BATCHES CEIL_DIV(SHARING, TAKEN)
#define OWN_CHUNK (GROUP_ID / BATCHES / p.key_heads)
#define KEY_HEAD (GROUP_ID / BATCHES % p.key_heads)
#define OFFSET (GROUP_ID % BATCHES * TAKEN + LOCAL_ID / CHUNK % TAKEN)
#define HEAD (KEY_HEAD * SHARING + min(OFFSET, SHARING - 1))
#define UNIT (OWN_CHUNK * p.heads + HEAD)

// Where a token's q (which = 0) or k starts in `prepared`.
#define PREPARED_AT(which, token) ((OWN_CHUNK * CHUNK + (token)) * p.stride + ((which) * p.key_heads + KEY_HEAD) * KP)

// What an invocation reads of its token. It is loaded early, beside the rows of q and k.
struct Token {
    float gate, strength, nq, nk;
};
#ifndef GLSL
typedef struct Token Token;
#endif

INLINE Token load_token(CONTEXT Span span) {
    const int j = LOCAL_ID % CHUNK, at = (span.first + min(j, max(span.count, 1) - 1)) * p.heads + HEAD;
    const int of_query = (2 * OWN_CHUNK * p.key_heads + KEY_HEAD) * CHUNK + j;
    const float gate = HAS(g) && BY_ROW == 0 ? LD(g, at) : 0.0f, strength = HAS(beta) ? LD(beta, at) : 1.0f;
    Token token;
    token.nq = HAS(factors) ? LD(factors, of_query) : 1.0f;
    token.nk = HAS(factors) ? LD(factors, of_query + p.key_heads * CHUNK) : 1.0f;
    token.gate = j < span.count ? floor_gate(gate) : 0.0f;
    token.strength = j < span.count ? strength : 0.0f;
    return token;
}

// Stores column j of O (kind 0), or of M.
INLINE void store_column(CONTEXT int kind, int j, float column[CHUNK], float multiplier) {
    if (BLOCK > 0) {
        UNROLL for (int i = 0; i + 8 <= CHUNK; i += 8) if (j < (i / SIDE + 1) * SIDE) {
            const int at = ((UNIT * SOLVED_TILES + TILE_OF(kind, j / SIDE, i / SIDE)) * SIDE + i % SIDE) * SIDE + 8 * (j % SIDE);
            uint high[4], low[4];
            EACH(n, 4) {
                const float a = column[i + 2 * n] * multiplier, b = column[i + 2 * n + 1] * multiplier;
                high[n] = kind == 0 ? pack_halves(a, b) : pack_halves(leading_bits(a), leading_bits(b));
                low[n] = pack_halves(a - leading_bits(a), b - leading_bits(b));
            }
            STW4(solved, at, make_uint4(high[0], high[1], high[2], high[3]));
            if (kind != 0) STW4(solved, at + TRIANGLE * SIDE * SIDE, make_uint4(low[0], low[1], low[2], low[3]));
        }
    } else {
        UNROLL for (int i = 0; i + 4 <= CHUNK; i += 4) {
            const int at = ((2 * UNIT + 1 - kind) * CHUNK + i) * CHUNK + 4 * j;
            ST4(solved, at, make4(column[i], column[i + 1], column[i + 2], column[i + 3]));
        }
    }
}

INLINE void solve_column(CONTEXT Token token) {
    const int j = LOCAL_ID % CHUNK, tokens = LOCAL_ID - j;
    float of_m[CHUNK], of_o[CHUNK], terms[CHUNK];    // terms[l] = M[l,j] D[i,l]
    float until = 1.0f, since = 1.0f, total = 0.0f;  // exp(G_j), D[i,j] and G_last
    float largest = 1.0f;
    EACH(i, CHUNK) {
        const float4 turn = steps[tokens + i];
        const int keys_row = i * (CHUNK / 4), queries_row = (CHUNK + i) * (CHUNK / 4);
        if (i <= j) until *= turn.x;
        else since *= turn.x;
        total += turn.z;
        if (DELTA != 0) {
            float by_keys = 0.0f, by_queries = 0.0f;
            // With `l < i` as the loop's bound, compilers keep the arrays in memory.
            EACH(n, CHUNK / 4) if (4 * n < i) {
                const float4 with_key = as_float4(stage[keys_row + n]), with_query = as_float4(stage[queries_row + n]);
                EACH(l, 4) if (4 * n + l < i) {
                    terms[4 * n + l] *= turn.x;
                    by_keys = fma(part4(with_key, l), terms[4 * n + l], by_keys);
                    by_queries = fma(part4(with_query, l), terms[4 * n + l], by_queries);
                }
            }
            of_m[i] = terms[i] = i == j ? 1.0f : -turn.y * by_keys;
            of_o[i] = fma(as_float(QUAD_WORD(stage, queries_row, i)), of_m[i], by_queries);
            largest = fmax(largest, fabs(of_m[i]));
        } else {
            of_m[i] = i == j ? 1.0f : 0.0f;
            of_o[i] = i >= j ? as_float(QUAD_WORD(stage, queries_row, j)) * since : 0.0f;
        }
    }
    // In float16, the column is brought below 1 and r_j makes up for it.
    const float2 scaling = BLOCK > 0 && DELTA != 0 ? power_scaling(largest, -1) : make2(1.0f, 1.0f);
    store_column(PASS 0, j, of_o, scaling.x);
    if (BLOCK == 0 || DELTA != 0) store_column(PASS 1, j, of_m, scaling.x);

    until /= LIFT;
    const float of_value = token.strength * token.nk * scaling.y, of_state = -steps[LOCAL_ID].y * until * scaling.y;
    ST4(weights, 4 * (UNIT * WEIGHT_QUADS + j), make4(of_value, of_state, until, since));
    ST(output_factors, UNIT * CHUNK + j, p.scale * token.nq);
    const float2 decay = decay_of(total);
    if (j == 0) ST4(weights, 4 * (UNIT * WEIGHT_QUADS + CHUNK), make4(decay.x, decay.y, 0.0f, 0.0f));
}

// Begins with the barrier that the products need.
INLINE void solve_heads(CONTEXT Span span, Token token) {
    steps[LOCAL_ID] = make4(gate_exp(token.gate), DELTA != 0 ? token.strength * token.nk * token.nk : 0.0f, token.gate, 0.0f);
    BARRIER();
    if (LOCAL_ID < TAKEN * CHUNK && OFFSET < SHARING) {
        const int j = LOCAL_ID % CHUNK;
        if (HAS(journal) && BY_ROW == 0 && j < span.count) ST(journal, journal_entry(PASS span, j) + JOURNAL_GATES + HEAD, token.gate);
        solve_column(PASS token);
    }
}
