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

#define PAIR(kind, i, j) part4(pairs[((kind) * CHUNK + (i)) * 4 + (j) / 4], (j) % 4)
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
            const Slice factor = LD_SLICE(b, (at) + (first + c) * 16, SLICE);                                \
            ASK_AHEAD(b, (at) + (VP + first + c) * 16, 1);                                                   \
            const int tokens = COLUMNS_AT(unit, plane) + (first + c) * CHUNK + block * OWN;                  \
            EACH(t, OWN) own[t] += part4(LD4(columns, tokens + t / 4 * 4), t % 4) * factor;                  \
        }                                                                                                    \
        EACH(t, OWN) sums[block * OWN + t] = own[t];                                                         \
    }

// dP (kind 0), dA (1) or dbeta (2), for a slice of the tokens from j on.
INLINE void multiply_pairs(CONTEXT int unit, int kind, int j) {
    const int residuals = COLUMNS_AT(unit, RESIDUALS) + j;
    if (kind == 2) {
        Slice sum = splat(0.0f);
        for (int c = 0; c < VP; c++) {
            sum += LD_SLICE(columns, residuals + c * CHUNK, SLICE) * LD_SLICE(columns, COLUMNS_AT(unit, WRITTEN_GRADIENTS) + j + c * CHUNK, SLICE);
        }
        SHARED_SLICE(pairs, 2 * CHUNK * CHUNK + j) = sum;
        return;
    }
    Slice sums[CHUNK];
    MULTIPLY(sums, kind == 0 ? OUTPUT_GRADIENTS : WRITTEN_GRADIENTS, columns, residuals)
    EACH(i, CHUNK) SHARED_SLICE(pairs, (kind * CHUNK + i) * CHUNK + j) = sums[i] * SHARED_SLICE(strengths, j) * (kind == 0 ? 1.0f : -STRENGTH(i));
}

// The terms through A and P.
INLINE void within_chunk(CONTEXT int unit, int d, INOUT Slice dq[CHUNK], INOUT Slice dk[CHUNK], INOUT Slice dg[CHUNK]) {
    Slice key[CHUNK], fading[CHUNK];
    EACH(i, CHUNK) {
        const Slice query = QUERY(unit, i, d), decay = DECAY(unit, i, d);
        key[i] = KEY(unit, i, d);
        fading[i] = splat(1.0f);
        Slice of_query = PAIR(0, i, i) * key[i], of_key = PAIR(0, i, i) * query, spanning = splat(0.0f);
        dg[i] = splat(0.0f);
        EACH(j, CHUNK) if (j < i) {
            fading[j] *= decay;
            const Slice faded = key[j] * fading[j], pull = PAIR(0, i, j) * query + PAIR(1, i, j) * key[i];
            of_query += PAIR(0, i, j) * faded;
            of_key += PAIR(1, i, j) * faded;
            dk[j] += pull * fading[j];
            spanning += pull * faded;
            dg[(j + 1) % CHUNK] += spanning;
        }
        dq[i] = of_query;
        dk[i] = of_key;
    }
}

// Adds the terms through S and dS.
INLINE void through_states(CONTEXT int unit, int d, INOUT Slice dq[CHUNK], INOUT Slice dk[CHUNK], INOUT Slice dg[CHUNK]) {
    const int state = STATE_AT(unit, FORWARD, d), gradient = STATE_AT(unit, REVERSE, d);
    Slice sums[CHUNK], kept[2], fading, spanning;
    EACH(c, 2) kept[c] = splat(0.0f);
    if (HAS(d_g)) for (int first = 0; first < VP; first += 4) EACH(c, 4) {
        kept[c % 2] += LD_SLICE(states, state + (first + c) * 16, SLICE) * LD_SLICE(states, gradient + (first + c) * 16, SLICE);
    }

    MULTIPLY(sums, OUTPUT_GRADIENTS, states, state)
    fading = splat(1.0f);
    EACH_TOKEN(i, CHUNK) {
        fading *= DECAY(unit, i, d);
        sums[i] *= fading;
        dq[i] += sums[i];
    }
    spanning = (kept[0] + kept[1]) * fading;
    EACH_TOKEN(n, CHUNK) {
        spanning += sums[CHUNK - 1 - n] * QUERY(unit, CHUNK - 1 - n, d);
        dg[CHUNK - 1 - n] += spanning;
    }

    MULTIPLY(sums, WRITTEN_GRADIENTS, states, state)
    fading = splat(1.0f);
    EACH_TOKEN(i, CHUNK) {
        fading *= DECAY(unit, i, d);
        sums[i] *= fading * -STRENGTH(i);
        dk[i] += sums[i];
    }
    spanning = splat(0.0f);
    EACH_TOKEN(n, CHUNK) {
        spanning += sums[CHUNK - 1 - n] * KEY(unit, CHUNK - 1 - n, d);
        dg[CHUNK - 1 - n] += spanning;
    }

    MULTIPLY(sums, RESIDUALS, states, gradient)
    fading = splat(1.0f);
    EACH_TOKEN(n, CHUNK) {
        const int j = CHUNK - 1 - n;
        sums[j] *= fading * STRENGTH(j);
        dk[j] += sums[j];
        fading *= DECAY(unit, j, d);
    }
    spanning = splat(0.0f);
    EACH_TOKEN(j, CHUNK - 1) {
        spanning += sums[j] * KEY(unit, j, d);
        dg[j + 1] += spanning;
    }
}

KERNEL {
    const int unit = GROUP_ID;
    const Span span = load_span(PASS unit / HEADS);
    for (int t = LOCAL_ID; t < CHUNK; t += GROUP) STRENGTH(t) = t < span.count ? LD(beta, TOKEN_HEAD(span, t, unit)) : 0.0f;
    EACH(t, CHUNK) gate_sums[t * (GROUP + 1) + LOCAL_ID] = 0.0f;
    BARRIER();
    EACH_SLICE(i, 3 * CHUNK) multiply_pairs(PASS unit, i / CHUNK, i % CHUNK);
    EACH_SLICE(column, VP) {
        Slice dw[CHUNK];
        LOAD_BY_CHANNEL(columns, COLUMNS_AT(unit, WRITTEN_GRADIENTS) + column * CHUNK, dw)
        EACH_TOKEN(t, CHUNK) ST_SLICE(d_v, TOKEN_HEAD(span, t, unit) * V + column, VALID_IN(span, t, V, column), STRENGTH(t) * dw[t]);
    }
    BARRIER();

    EACH_SLICE(d, KP) {
        Slice dq[CHUNK], dk[CHUNK], dg[CHUNK];
        within_chunk(PASS unit, d, dq, dk, dg);
        through_states(PASS unit, d, dq, dk, dg);
        EACH_TOKEN(t, CHUNK) {
            ST_SLICE(partial, ROW_AT(unit, 0, t) + d, SLICE, dq[t]);
            ST_SLICE(partial, ROW_AT(unit, 1, t) + d, SLICE, dk[t]);
            if (BY_ROW != 0) ST_SLICE(d_g, TOKEN_HEAD(span, t, unit) * K + d, VALID_IN(span, t, K, d), dg[t]);
            if (BY_ROW == 0) gate_sums[t * (GROUP + 1) + LOCAL_ID] += sum_of(dg[t]);
        }
    }
    BARRIER();

    for (int t = LOCAL_ID; t < span.count; t += GROUP) {
        float sum = 0.0f;
        for (int i = 0; i < GROUP; i++) sum += gate_sums[t * (GROUP + 1) + i];
        if (HAS(d_g) && BY_ROW == 0) ST(d_g, TOKEN_HEAD(span, t, unit), sum);
        ST(d_beta, TOKEN_HEAD(span, t, unit), QUAD_FLOAT(pairs, 2 * CHUNK * 4, t));
    }
}
