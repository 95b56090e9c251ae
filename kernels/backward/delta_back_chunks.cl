// Each chunk's gradients, from its S, dS, r and dw (chunks.h). A work-group owns a unit.
//
//   dv_i = beta_i dw_i      dbeta_i = dw_i . r_i      dP[i,j] = do_i . w_j      dA[i,j] = -dv_i . w_j
//
// Every term of dq and dk has the decays of a run of tokens, and times q or k it is a term of their gates'
// gradients. Those add up just such terms, and take no difference of sums, so a closed gate gets exactly 0.
//
//   pairs      shared, [CHUNK i, CHUNK j] of dP and of dA, and then dbeta
//   strengths  shared: beta
//   gate_sums  shared, [CHUNK, GROUP + 1]: each invocation's share of dg, unless BY_ROW

#include "chunks.h"

#define PAIR(kind, i, j) QUAD_FLOAT(pairs, ((kind) * CHUNK + (i)) * 4, j)
#define STRENGTH(t) QUAD_FLOAT(strengths, 0, t)
#if !defined(HAS_CPU)
#define OWN 16  // tokens whose sums are in registers
#elif defined(__AVX512F__)
#define OWN 8
#else
#define OWN 4
#endif

// sums[t] = token t of a plane of `columns`, times the slices of a [VP, 16] block of buffer b.
#define MULTIPLY(sums, plane, b, at)                                                                         \
    EACH_TOKEN(block, CHUNK / OWN) {                                                                         \
        Slice own[OWN];                                                                                      \
        EACH(t, OWN) own[t] = splat(0.0f);                                                                   \
        NO_UNROLL for (int first = 0; first < VP; first += 4) EACH(c, 4) {                                   \
            const Slice factor = LD_SCRATCH(b, (at) + (first + c) * 16);                                     \
            ASK_AHEAD(b, (at) + (VP + first + c) * 16, 1);                                                   \
            const int tokens = COLUMNS_AT(unit, plane) + (first + c) * CHUNK + block * OWN;                  \
            EACH(n, OWN / 4) {                                                                               \
                const float4 quad = as_float4(LDW4(columns, tokens + 4 * n));                                \
                own[4 * n] += quad.x * factor;                                                               \
                own[4 * n + 1] += quad.y * factor;                                                           \
                own[4 * n + 2] += quad.z * factor;                                                           \
                own[4 * n + 3] += quad.w * factor;                                                           \
            }                                                                                                \
        }                                                                                                    \
        EACH(t, OWN) sums[block * OWN + t] = own[t];                                                         \
    }

// dP (kind 0), dA (1) or dbeta (2), for a slice of the tokens from j on.
INLINE void multiply_pairs(CONTEXT int unit, int kind, int j) {
    const int residuals = COLUMNS_AT(unit, RESIDUALS) + j;
    if (kind == 2) {
        Slice sum = splat(0.0f);
        for (int c = 0; c < VP; c++) {
            sum += LD_SCRATCH(columns, residuals + c * CHUNK) * LD_SCRATCH(columns, COLUMNS_AT(unit, WRITTEN_GRADIENTS) + j + c * CHUNK);
        }
        SHARED_SLICE(pairs, 2 * CHUNK * CHUNK + j) = sum;
        return;
    }
    Slice sums[CHUNK];
    MULTIPLY(sums, kind == 0 ? OUTPUT_GRADIENTS : WRITTEN_GRADIENTS, columns, residuals)
    EACH(i, CHUNK) SHARED_SLICE(pairs, (kind * CHUNK + i) * CHUNK + j) = sums[i] * SHARED_SLICE(strengths, j) * (kind == 0 ? 1.0f : -STRENGTH(i));
}

#define ADD_PARTIAL(plane, t, x) ST_SCRATCH(partial, PARTIAL_AT(unit, plane, t) + d, LD_SCRATCH(partial, PARTIAL_AT(unit, plane, t) + d) + (x))
#define GATE_SUM(t) gate_sums[(t) * (GROUP + 1) + LOCAL_ID]
#define ADD_TO_GATE(t, x) { if (BY_ROW != 0) ADD_PARTIAL(2, t, x); if (BY_ROW == 0) GATE_SUM(t) += sum_of(x); }

// The terms through A and P. Skipping the absent tokens also keeps Intel's compiler from loading too far ahead.
INLINE void within_chunk(CONTEXT Span span, int unit, int d) {
    Slice key[CHUNK], fading[CHUNK], dk[CHUNK], dg[CHUNK];
    EACH(i, CHUNK) {
        const Slice query = QUERY(unit, i, d), decay = DECAY(unit, i, d);
        key[i] = KEY(unit, i, d);
        fading[i] = splat(1.0f);
        Slice of_query = PAIR(0, i, i) * key[i], of_key = PAIR(0, i, i) * query, spanning = splat(0.0f);
        dg[i] = splat(0.0f);
        if (i < span.count) EACH(j, CHUNK) if (j < i) {
            fading[j] *= decay;
            const float dP = PAIR(0, i, j), dA = PAIR(1, i, j);
            const Slice faded = key[j] * fading[j], pull = dP * query + dA * key[i];
            of_query += dP * faded;
            of_key += dA * faded;
            dk[j] += pull * fading[j];
            spanning += pull * faded;
            dg[(j + 1) % CHUNK] += spanning;
        }
        ST_SCRATCH(partial, PARTIAL_AT(unit, 0, i) + d, of_query);
        dk[i] = of_key;
    }
    EACH(t, CHUNK) {
        ST_SCRATCH(partial, PARTIAL_AT(unit, 1, t) + d, dk[t]);
        if (BY_ROW != 0) ST_SCRATCH(partial, PARTIAL_AT(unit, 2, t) + d, dg[t]);
        if (BY_ROW == 0) GATE_SUM(t) += sum_of(dg[t]);
    }
}

// Adds the terms of q (which = 0) or k reading S, and with the first those of S decaying through the whole chunk.
INLINE void through_state(CONTEXT int unit, int which, int d) {
    const int state = STATE_AT(unit, FORWARD, d), gradient = STATE_AT(unit, REVERSE, d);
    Slice sums[CHUNK], kept[2], fading = splat(1.0f);
    MULTIPLY(sums, which == 0 ? OUTPUT_GRADIENTS : WRITTEN_GRADIENTS, states, state)
    EACH_TOKEN(i, CHUNK) {
        // With a load under the condition, SwiftShader does not finish compiling this.
        const float taken = -STRENGTH(i);
        fading *= DECAY(unit, i, d);
        sums[i] *= fading * (which == 0 ? 1.0f : taken);
        ADD_PARTIAL(which, i, sums[i]);
    }
    EACH(c, 2) kept[c] = splat(0.0f);
    if (which == 0 && HAS(d_g)) NO_UNROLL for (int first = 0; first < VP; first += 4) EACH(c, 4) {
        kept[c % 2] += LD_SCRATCH(states, state + (first + c) * 16) * LD_SCRATCH(states, gradient + (first + c) * 16);
    }
    Slice spanning = (kept[0] + kept[1]) * fading;
    EACH_TOKEN(n, CHUNK) {
        spanning += sums[CHUNK - 1 - n] * LD_SCRATCH(rows, ROW_AT(unit / p.sharing, which, CHUNK - 1 - n) + d);
        ADD_TO_GATE(CHUNK - 1 - n, spanning)
    }
}

// Adds the terms of k being written into the state after the chunk, which are the last.
INLINE void through_gradient(CONTEXT Span span, int unit, int d) {
    Slice sums[CHUNK], fading = splat(1.0f), spanning = splat(0.0f);
    MULTIPLY(sums, RESIDUALS, states, STATE_AT(unit, REVERSE, d))
    EACH_TOKEN(n, CHUNK) {
        const int j = CHUNK - 1 - n;
        sums[j] *= fading * STRENGTH(j);
        ADD_PARTIAL(1, j, sums[j]);
        fading *= DECAY(unit, j, d);
    }
    EACH_TOKEN(t, CHUNK) {
        ADD_TO_GATE(t, spanning)
        spanning += sums[t] * KEY(unit, t, d);
        if (BY_ROW != 0) ST_SLICE(d_g, TOKEN_HEAD(span, t, unit) * K + d, VALID_IN(span, t, K, d), LD_SCRATCH(partial, PARTIAL_AT(unit, 2, t) + d));
    }
}

KERNEL {
    const int unit = GROUP_ID;
    const Span span = load_span(PASS unit / HEADS);
    for (int t = LOCAL_ID; t < CHUNK; t += GROUP) STRENGTH(t) = t < span.count ? LD(beta, TOKEN_HEAD(span, t, unit)) : 0.0f;
    EACH(t, CHUNK) GATE_SUM(t) = 0.0f;
    BARRIER();
    EACH_SLICE(i, 3 * CHUNK) multiply_pairs(PASS unit, i / CHUNK, i % CHUNK);
    EACH_SLICE(column, VP) {
        Slice dw[CHUNK];
        LOAD_BY_CHANNEL(columns, COLUMNS_AT(unit, WRITTEN_GRADIENTS) + column * CHUNK, dw)
        EACH_TOKEN(t, CHUNK) ST_SLICE(d_v, TOKEN_HEAD(span, t, unit) * V + column, VALID_IN(span, t, V, column), STRENGTH(t) * dw[t]);
    }
    BARRIER();

    // Without these loops, compilers would keep one part's loads for the next, and run out of registers.
    EACH_SLICE(d, KP) within_chunk(PASS span, unit, d);
    EACH_SLICE(d, KP) {
        NO_UNROLL for (int which = 0; which < 2; which++) through_state(PASS unit, which, d);
        through_gradient(PASS span, unit, d);
    }
    BARRIER();

    for (int t = LOCAL_ID; t < span.count; t += GROUP) {
        float sum = 0.0f;
        for (int i = 0; i < GROUP; i++) sum += gate_sums[t * (GROUP + 1) + i];
        if (HAS(d_g) && BY_ROW == 0) ST(d_g, TOKEN_HEAD(span, t, unit), sum);
        ST(d_beta, TOKEN_HEAD(span, t, unit), QUAD_FLOAT(pairs, 2 * CHUNK * 4, t));
    }
    BARRIER();  // without it, PoCL also runs the loop above in invocations that are past the chunk's end
}
