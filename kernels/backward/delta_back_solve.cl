// Solves a chunk's two triangular systems as far as they do not depend on S and dS, and so writes `keys` and
// `columns` (chunks.h). A work-group owns a unit.
//
//   shares     shared, [PARTS, A or P, CHUNK i, CHUNK j]: the products over each part of the channels
//   pairs      shared, [3, CHUNK i, CHUNK j]: A[i,j] beta_j, A[i,j] beta_i and P[i,j]
//   strengths  shared: beta

#include "chunks.h"

#define PARTS CEIL_DIV(GROUP, CHUNK)
#define PAIR(kind, i, j) pairs[((kind) * CHUNK + (i)) * CHUNK + (j)]

INLINE void multiply_pairs(CONTEXT int unit, int j, int part) {
    Slice with_keys[CHUNK], with_queries[CHUNK];
    EACH(i, CHUNK) with_keys[i] = with_queries[i] = splat(0.0f);
    NO_UNROLL for (int d = part * SLICE; d < KP; d += PARTS * SLICE) {
        Slice faded = KEY(unit, j, d);
        EACH(i, CHUNK) if (i >= j) {
            if (i > j) faded *= DECAY(unit, i, d);
            with_keys[i] += KEY(unit, i, d) * faded;
            with_queries[i] += QUERY(unit, i, d) * faded;
        }
    }
    EACH(i, CHUNK) {
        shares[(2 * part * CHUNK + i) * CHUNK + j] = i > j ? sum_of(with_keys[i]) : 0.0f;
        shares[((2 * part + 1) * CHUNK + i) * CHUNK + j] = i >= j ? sum_of(with_queries[i]) : 0.0f;
    }
}

INLINE void substitute_forward(CONTEXT INOUT Slice x[CHUNK]) {
    EACH(i, CHUNK) EACH(j, CHUNK) if (j < i) x[i] -= PAIR(0, i, j) * x[j];
}

INLINE void substitute_in_reverse(CONTEXT INOUT Slice x[CHUNK]) {
    EACH(n, CHUNK) EACH(j, CHUNK) if (j < CHUNK - 1 - n) x[j] -= PAIR(1, CHUNK - 1 - n, j) * x[CHUNK - 1 - n];
}

// a_last in two parts.
INLINE void store_chunk_decay(CONTEXT Span span, int unit, int d) {
    Slice total = splat(0.0f);
    if (HAS(g)) for (int t = 0; t < span.count; t++) {
        const int at = TOKEN_HEAD(span, t, unit);
        total += floor_of_gates(BY_ROW != 0 ? LD_SLICE(g, at * K + d, K - d) : splat(LD(g, at)));
    }
    NO_UNROLL for (int l = 0; l < SLICE; l++) {
        const float2 decay = decay_of(float_of(total, l));
        ST(keys, KEYS_AT(unit, CHUNK_DECAY) + d + l, decay.x);
        ST(keys, KEYS_AT(unit, CHUNK_DECAY) + KP + d + l, decay.y);
    }
}

INLINE void fade_rows(CONTEXT int unit, int d) {
    Slice since_start = splat(1.0f), until_end = splat(1.0f);
    NO_UNROLL for (int first = 0; first < CHUNK; first += 4) EACH(n, 4) {
        const int i = first + n, j = CHUNK - 1 - i;
        since_start *= DECAY(unit, i, d);
        ST_SCRATCH(keys, KEYS_AT(unit, WRITING_KEYS + REVERSE) + i * KP + d, -strengths[i] * KEY(unit, i, d) * since_start);
        ST_SCRATCH(keys, KEYS_AT(unit, FADED_QUERIES) + i * KP + d, QUERY(unit, i, d) * since_start);
        ST_SCRATCH(keys, KEYS_AT(unit, WRITING_KEYS + FORWARD) + j * KP + d, strengths[j] * KEY(unit, j, d) * until_end);
        until_end *= DECAY(unit, j, d);
    }
}

INLINE void solve_keys(CONTEXT int unit, int direction, int d) {
    Slice x[CHUNK], fading = splat(1.0f);
    if (direction == FORWARD) {
        EACH(i, CHUNK) {
            fading *= DECAY(unit, i, d);
            x[i] = -KEY(unit, i, d) * fading;
        }
        substitute_forward(PASS x);
    } else {
        EACH(n, CHUNK) {
            x[CHUNK - 1 - n] = KEY(unit, CHUNK - 1 - n, d) * fading;
            fading *= DECAY(unit, CHUNK - 1 - n, d);
        }
        substitute_in_reverse(PASS x);
    }
    STORE_BY_CHANNEL(keys, KEYS_AT(unit, READING_KEYS + direction) + d * CHUNK, x)
}

INLINE void solve_values(CONTEXT Span span, int unit, int column) {
    Slice x[CHUNK];
    EACH_TOKEN(t, CHUNK) x[t] = LD_SLICE(v, TOKEN_HEAD(span, t, unit) * V + column, VALID_IN(span, t, V, column));
    substitute_forward(PASS x);
    STORE_BY_CHANNEL(columns, COLUMNS_AT(unit, RESIDUALS) + column * CHUNK, x)
}

INLINE void solve_gradients(CONTEXT Span span, int unit, int column) {
    Slice x[CHUNK], of_output[CHUNK];
    EACH_TOKEN(t, CHUNK) x[t] = of_output[t] = p.scale * LD_SLICE(d_out, TOKEN_HEAD(span, t, unit) * V + column, VALID_IN(span, t, V, column));
    STORE_BY_CHANNEL(columns, COLUMNS_AT(unit, OUTPUT_GRADIENTS) + column * CHUNK, of_output)
    EACH(i, CHUNK) {
        EACH(j, CHUNK) if (j < i) x[j] += PAIR(2, i, j) * x[i];
        x[i] *= PAIR(2, i, i);
    }
    substitute_in_reverse(PASS x);
    STORE_BY_CHANNEL(columns, COLUMNS_AT(unit, WRITTEN_GRADIENTS) + column * CHUNK, x)
}

KERNEL {
    const int unit = GROUP_ID;
    const Span span = load_span(PASS unit / HEADS);
    for (int t = LOCAL_ID; t < CHUNK; t += GROUP) strengths[t] = t < span.count ? LD(beta, TOKEN_HEAD(span, t, unit)) : 0.0f;
    NO_UNROLL for (int job = LOCAL_ID; job < CHUNK * PARTS; job += GROUP) {
        ASK_AHEAD(v, TOKEN_HEAD(span, job, unit) * V, V);
        ASK_AHEAD(d_out, TOKEN_HEAD(span, job, unit) * V, V);
        multiply_pairs(PASS unit, job / PARTS, job % PARTS);
    }
    BARRIER();

    for (int pair = LOCAL_ID; pair < CHUNK * CHUNK; pair += GROUP) {
        float of_keys = 0.0f, of_queries = 0.0f;
        EACH(part, PARTS) {
            of_keys += shares[2 * part * CHUNK * CHUNK + pair];
            of_queries += shares[(2 * part + 1) * CHUNK * CHUNK + pair];
        }
        PAIR(0, 0, pair) = of_keys * strengths[pair % CHUNK];
        PAIR(1, 0, pair) = of_keys * strengths[pair / CHUNK];
        PAIR(2, 0, pair) = of_queries;
    }
    BARRIER();

    EACH_SLICE(d, KP) {
        store_chunk_decay(PASS span, unit, d);
        fade_rows(PASS unit, d);
    }
    // Each has a loop of its own, so that compilers keep no loads from one for the next.
    EACH_SLICE(d, KP) solve_keys(PASS unit, FORWARD, d);
    EACH_SLICE(d, KP) solve_keys(PASS unit, REVERSE, d);
    EACH_SLICE(column, VP) solve_values(PASS span, unit, column);
    EACH_SLICE(column, VP) solve_gradients(PASS span, unit, column);
}
