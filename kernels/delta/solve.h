// Solves a chunk's triangular system (solved.h), given the products of its rows. A work-group owns one of
// the p.batches batches of up to TAKEN value heads into which a key head's p.sharing fall.
//
// The chunk's halves cut each matrix into two diagonal blocks and a corner. An invocation finds its own
// column of a diagonal block by substitution. Then those of columns j and j + PAIRS share the corners:
//   M10 = M11 x  and  O10 = P10 M00 + O11 x,  where x = A10 M00
//
//   stage  shared, blocks of [PAIRS, PAIRS] floats. It is given the blocks 00, 10 and 11 of k_i . k_j
//          and then of q_i . k_j. The invocations exchange columns through it too.
//   steps  shared: for each token its decay, beta nk^2 and its gate;  passed: a value from each invocation

#include "../include/gates.h"
#include "../include/journal.h"
#include "../include/scaling.h"
#include "solved.h"

#define TAKEN (BY_ROW != 0 ? 1 : GROUP / CHUNK)
// The last chunks go first: they are still in the cache, and the first will be when the scan starts.
#define TURN (p.groups - 1 - GROUP_ID)
#define OWN_CHUNK (TURN / p.batches / p.key_heads)
#define KEY_HEAD (TURN / p.batches - OWN_CHUNK * p.key_heads)
#define OFFSET ((TURN - TURN / p.batches * p.batches) * TAKEN + LOCAL_ID / CHUNK % TAKEN)
#define HEAD (KEY_HEAD * p.sharing + min(OFFSET, p.sharing - 1))
#define UNIT (OWN_CHUNK * p.heads + HEAD)

CONSTANT(PAIRS, CHUNK / 2)
#define ROW_QUADS CEIL_DIV(PAIRS, 4)
#define BLOCK_QUAD(block, i, n) stage[((block) * PAIRS + (i)) * ROW_QUADS + (n)]
#define BLOCK_WORD(block, i, j) QUAD_WORD(stage, ((block) * PAIRS + (i)) * ROW_QUADS, j)

// Where a token's q (which = 0) or k starts in `prepared`.
#define PREPARED_AT(which, token)                                                                  \
    (BLOCK > 0 ? (((OWN_CHUNK * p.key_heads + KEY_HEAD) * 2 + 1 - (which)) * CHUNK + (token)) * KP \
               : (OWN_CHUNK * CHUNK + (token)) * p.stride + ((which) * p.key_heads + KEY_HEAD) * KP)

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

// Stores the rows of one half, in column j of O (kind 0) or of M.
INLINE void store_column(CONTEXT int kind, int lower, int j, float column[PAIRS], float multiplier) {
    if (BLOCK > 0) {
        UNROLL for (int first = 0; first + 8 <= PAIRS; first += 8) {
            const int i = lower * PAIRS + first, tile = UNIT * SOLVED_TILES + TILE_OF(kind, j / SIDE, i / SIDE);
            const int at = (tile * SIDE + i % SIDE) * SIDE + 8 * (j % SIDE);
            uint high[4], low[4];
            EACH(n, 4) {
                const float2 pair = make2(column[first + 2 * n], column[first + 2 * n + 1]) * multiplier;
                // Not by unpacking the high word: NVIDIA's Vulkan compiler takes that for the pair itself.
                const float2 leading = make2(half_precision(pair.x), half_precision(pair.y));
                high[n] = operand_halves(leading.x, leading.y);
                low[n] = operand_halves(pair.x - leading.x, pair.y - leading.y);
            }
            STW4(solved, at, make_uint4(high[0], high[1], high[2], high[3]));
            if (kind != 0) STW4(solved, at + TRIANGLE * SIDE * SIDE, make_uint4(low[0], low[1], low[2], low[3]));
        }
    } else {
        EACH(i, PAIRS) ST(solved, ((2 * UNIT + kind) * CHUNK + lower * PAIRS + i) * CHUNK + j, column[i]);
    }
}

// sum + the first `count` entries of a block's row i times those of `column`. With a variable as a loop's
// bound, compilers would keep the array in memory.
INLINE float add_row(CONTEXT float sum, int block, int i, int count, float column[PAIRS]) {
    EACH(n, ROW_QUADS) if (4 * n < count) {
        const float4 entries = as_float4(BLOCK_QUAD(block, i, n));
        EACH(l, 4) if (4 * n + l < count) sum = fma(part4(entries, l), column[(4 * n + l) % PAIRS], sum);
    }
    return sum;
}

// A later token's infinity must not scale the earlier entries of its column to nothing.
INLINE float finite_size(float x) { return is_finite(x) ? fabs(x) : 0.0f; }

// Columns pass through a block as [quad of i, j].
INLINE void put_column(CONTEXT int block, int j, float column[PAIRS]) {
    EACH(n, ROW_QUADS) {
        const float4 quad = make4(column[4 * n], column[4 * n + 1], column[(4 * n + 2) % PAIRS], column[(4 * n + 3) % PAIRS]);
        BLOCK_QUAD(block, 0, n * PAIRS + j) = as_uint4(quad);
    }
}

INLINE void get_column(CONTEXT int block, int j, INOUT float column[PAIRS]) {
    EACH(n, ROW_QUADS) {
        const float4 quad = as_float4(BLOCK_QUAD(block, 0, n * PAIRS + j));
        EACH(l, 4) if (4 * n + l < PAIRS) column[4 * n + l] = part4(quad, l);
    }
}

// Begins with the barrier that the products need.
INLINE void solve_heads(CONTEXT Span span, Token token) {
    const int slot = LOCAL_ID / CHUNK, j = LOCAL_ID % CHUNK, lower = j / PAIRS, own = j % PAIRS, tokens = LOCAL_ID - j;
    const bool is_busy = slot < TAKEN && OFFSET < p.sharing;
    const float pull = DELTA != 0 ? token.strength * token.nk * token.nk : 0.0f;
    steps[LOCAL_ID] = make4(gate_exp(token.gate), pull, token.gate, 0.0f);
    BARRIER();

    float of_m[PAIRS], of_o[PAIRS], terms[PAIRS], corner[PAIRS];  // terms[l] = M[l,j] D[i,l]
    float until = 1.0f, since = 1.0f, total = 0.0f;               // exp(G_j), D[i,j] and G_last
    float largest = 1.0f, reach = 0.0f;                           // of column j of M
    if (is_busy) {
        EACH(i, PAIRS) {
            const float4 turn = steps[tokens + lower * PAIRS + i];
            if (i <= own) until *= turn.x;
            else since *= turn.x;
            total += turn.z;
            if (DELTA != 0) {
                EACH(l, PAIRS) if (l < i) terms[l] *= turn.x;
                of_m[i] = terms[i] = fma(-turn.y, add_row(PASS 0.0f, 2 * lower, i, i, terms), i == own ? 1.0f : 0.0f);
                of_o[i] = add_row(PASS 0.0f, 3 + 2 * lower, i, i + 1, terms);
                largest = fmax(largest, finite_size(of_m[i]));
                reach = fma(reach, turn.x, fabs(of_m[i]));
            } else {
                of_m[i] = i == own ? 1.0f : 0.0f;
                of_o[i] = i >= own ? as_float(BLOCK_WORD(3 + 2 * lower, i, own)) * since : 0.0f;
            }
        }
        if (lower == 0) passed[LOCAL_ID] = since;
        if (lower == 0 && DELTA != 0) put_column(PASS 6 + slot, own, terms);
    }
    BARRIER();

    // The first half's invocations find x, and the second's P10 M00.
    if (is_busy) {
        float onward = 1.0f;
        if (DELTA != 0) get_column(PASS 6 + slot, own, terms);
        EACH(i, PAIRS) {
            const float4 turn = steps[tokens + PAIRS + i];
            onward *= turn.x;
            total += turn.z;
            if (DELTA != 0) corner[i] = add_row(PASS 0.0f, 1 + 3 * lower, i, PAIRS, terms) * (lower == 0 ? -turn.y * onward : onward);
            else corner[i] = lower == 0 ? 0.0f : as_float(BLOCK_WORD(4, i, own)) * (passed[tokens + own] * onward);
        }
        if (lower == 0) since *= onward;
        else until *= steps[tokens].x * passed[tokens];
    }

    // In float16, a column is brought below 1 and r_j makes up for it.
    float2 scaling = make2(1.0f, 1.0f);
    float corner_scaling = 1.0f;
    if (DELTA != 0) {
        // Substitution corrects its own rounding, and the product with M11 does not. Only float32 shows that.
        float substituted[PAIRS];
        if (BLOCK == 0 && is_busy) EACH(i, PAIRS) {
            const float4 turn = steps[tokens + PAIRS + i];
            EACH(l, PAIRS) if (l < i) terms[l] *= turn.x;
            substituted[i] = terms[i] = fma(-turn.y, add_row(PASS 0.0f, 2, i, i, terms), corner[i]);
        }
        BARRIER();
        if (is_busy && lower == 0) put_column(PASS 3 * slot + 2, own, corner);
        if (is_busy && lower != 0) EACH(i, PAIRS) {
            BLOCK_WORD(3 * slot, i, own) = as_uint(of_m[i]);
            BLOCK_WORD(3 * slot + 1, i, own) = as_uint(of_o[i]);
        }
        BARRIER();
        if (is_busy) {
            get_column(PASS 3 * slot + 2, own, terms);
            EACH(i, PAIRS) {
                corner[i] = add_row(PASS lower == 0 ? 0.0f : corner[i], 3 * slot + lower, i, i + 1, terms);
                if (BLOCK == 0 && lower == 0) corner[i] = substituted[i];
                if (lower == 0) largest = fmax(largest, finite_size(corner[i]));
                if (lower == 0) reach = fma(reach, steps[tokens + PAIRS + i].x, fabs(corner[i]));
            }
        }
        if (BLOCK > 0) {
            scaling = power_scaling(largest, -1);
            passed[LOCAL_ID] = scaling.x;
            BARRIER();
            corner_scaling = passed[tokens + own];
        }
    }

    if (is_busy) {
        const bool has_m = BLOCK == 0 || DELTA != 0;
        store_column(PASS 0, lower, j, of_o, scaling.x);
        if (has_m) store_column(PASS 1, lower, j, of_m, scaling.x);
        if (has_m || lower != 0) store_column(PASS 1 - lower, 1, own, corner, corner_scaling);
        if (SIDE > PAIRS && (has_m || lower == 0)) {
            EACH(i, PAIRS) corner[i] = 0.0f;
            store_column(PASS lower, 0, PAIRS + own, corner, 1.0f);
        }

        until /= LIFT;
        reach = DELTA != 0 ? reach * scaling.x : since;
        if (BLOCK == 0) reach = 0.0f;  // only the scan on matrix units reads it
        const uint2 outer = make_uint2(as_uint(token.strength * token.nk * scaling.y), as_uint(p.scale * token.nq));
        ST4(weights, 4 * (UNIT * WEIGHT_QUADS + j), make4(until, -pull * until * scaling.y, reach, since));
        STW2(weights, OUTER_WEIGHTS(UNIT, j), outer);
        const float2 decay = decay_of(total);
        if (j == 0) ST4(weights, 4 * (UNIT * WEIGHT_QUADS + CHUNK), make4(decay.x, decay.y, 0.0f, 0.0f));
        if (HAS(journal) && BY_ROW == 0 && j < span.count) ST(journal, journal_entry(PASS span, j) + JOURNAL_GATES + HEAD, token.gate);
    }
    BARRIER();  // PoCL miscompiles a kernel that ends in a branch
}
