// Carries S through all of a span's chunks in one launch, in float32 (formulas in solved.h).
//
// A work-group owns COLUMNS columns of one head's S, in shared memory. For each chunk, invocation
// (i, quad) computes four columns of token i's r, u and output, and then 4 x 4 blocks of S. Shared
// memory sets the pace, so tokens i and i + CHUNK / 2 pair up for k S and q S: each takes half of
// the rows for both. A chunk's inputs are fetched while the one before is computed.
//
// LEAN is for devices with few registers: loops stay rolled, and q and k are not fetched ahead.

#include "../include/gates.h"
#include "../include/journal.h"
#include "solved.h"
#include "state_source.h"

#define QUADS (COLUMNS / 4)
#define KEY_QUADS (CEIL_DIV(K, 8) * 2)
#define PITCH (KEY_QUADS + 1)  // odd, so that rows fall in different banks
#define TOKEN_PITCH (CHUNK / 4 + 1)
#define KEY_LOADS CEIL_DIV(CHUNK * KEY_QUADS, GROUP)
#define MATRIX_LOADS CEIL_DIV(CHUNK * CHUNK / 2, GROUP)
#define BLOCKS CEIL_DIV(KEY_QUADS, CHUNK)
#define AT_ONCE (LEAN != 0 ? 1 : BLOCKS)
#define EACH_IN_TURNS(i, count)                                                      \
    NO_UNROLL for (int turn = 0; turn < (LEAN != 0 ? count : 1); turn++)             \
        UNROLL for (int step = 0, i = turn; step < (LEAN != 0 ? 1 : count); step++, i++)
#define KEYS_TO_WRITE (BY_ROW != 0 ? CHUNK * PITCH : 0)  // where they are in `keys`
#define STRIDE (2 * p.key_heads * K + p.heads * V)
#define ROW_KINDS (2 + BY_ROW)  // k, q, and k to write

// This invocation's load n of a chunk's rows of one kind.
INLINE float4 load_rows(CONTEXT int chunk, int head, int kind, int n) {
    const int item = n * GROUP + LOCAL_ID, token = min(item / KEY_QUADS, CHUNK - 1), row = item % KEY_QUADS * 4;
    if (BY_ROW != 0) return LD_QUAD(faded, (((chunk * p.heads + head) * FADED_BLOCKS + kind) * CHUNK + token) * K + row, K - row);
    const int own_head = (1 - kind) * p.key_heads + head / (p.heads / p.key_heads);
    return LD_QUAD(prepared, (chunk * CHUNK + token) * STRIDE + own_head * K + row, K - row);
}

INLINE void share_rows(CONTEXT int kind, int n, float4 loaded) {
    const int item = n * GROUP + LOCAL_ID, at = item / KEY_QUADS * PITCH + item % KEY_QUADS;
    if (item < CHUNK * KEY_QUADS && kind == 1) queries[at] = loaded;
    if (item < CHUNK * KEY_QUADS && kind != 1) keys[kind / 2 * KEYS_TO_WRITE + at] = loaded;
}

KERNEL {
    const int tiles = CEIL_DIV(V, COLUMNS), head = GROUP_ID / tiles % p.heads;
    const Span span = load_span(PASS GROUP_ID / tiles / p.heads);
    if (span.left == 0) return;
    // Neighbours share a quad or a token, which lets one access to shared memory serve more of them.
    const int i = LOCAL_ID / (2 * QUADS) * 2 + (LOCAL_ID & 1), quad = LOCAL_ID / 2 % QUADS;
    const int partner = i ^ CHUNK / 2, first_quad = i < CHUNK / 2 ? 0 : KEY_QUADS / 2;
    const int column = GROUP_ID % tiles * COLUMNS + 4 * quad;
    const int first_element = (span.row * p.heads + head) * K * V + column;

    uint own_bits = span.count > 0 ? LDB(prepared, span.chunk * CHUNK * STRIDE) : 0u;
    EACH(n, 4 * BLOCKS) {
        const int row = n * CHUNK + i;
        const float4 value = LD_STATE_QUAD(STARTS_FRESH(span), first_element + row * V, row < K ? V - column : 0);
        if (row < 4 * KEY_QUADS) s[row * QUADS + quad] = value;
        own_bits += sum_of_bits(value);
    }

    const uint first_step = scrambled(own_bits);
    float4 value;
    float2 of_state, decay;
    float since, value_weight, factor, shift = 0.0f;
    NO_UNROLL for (int next = 0; next < span.count + CHUNK && span.count > 0; next += CHUNK) {
        // The last round has nothing to fetch, and takes its own chunk again.
        const int chunk = span.chunk + min(next, span.count - 1) / CHUNK, unit = chunk * p.heads + head;
        float4 next_rows[ROW_KINDS * KEY_LOADS], next_matrices[MATRIX_LOADS];
        if (LEAN == 0) EACH(n, KEY_LOADS) EACH(kind, ROW_KINDS) next_rows[n * ROW_KINDS + kind] = load_rows(PASS chunk, head, kind, n);
        EACH(n, MATRIX_LOADS) {
            next_matrices[n] = LD4(solved, 2 * unit * CHUNK * CHUNK + 4 * min(n * GROUP + LOCAL_ID, CHUNK * CHUNK / 2 - 1));
        }
        const float4 next_value = LD_QUAD(prepared, (chunk * CHUNK + i) * STRIDE + 2 * p.key_heads * K + head * V + column, V - column);
        // Not the whole quad: the register of its unused part would be reused, and that waits for the load.
        const float2 next_of_state = LD4(weights, 4 * (unit * WEIGHT_QUADS + i)).xy;
        const float next_since = LD(weights, 4 * (unit * WEIGHT_QUADS + i) + 3);
        const uint2 next_outer = LDW2(weights, OUTER_WEIGHTS(unit, i));
        const float2 next_decay = LD4(weights, 4 * (unit * WEIGHT_QUADS + CHUNK)).xy;

        if (next > 0) {
            float4 by_key = splat4(0.0f), by_query = by_key, other_by_key = by_key, other_by_query = by_key;
            EACH_IN_TURNS(n, KEY_QUADS / 2) {
                const int d = first_quad + n;
                const float4 key = keys[i * PITCH + d], other_key = keys[partner * PITCH + d];
                const float4 query = queries[i * PITCH + d], other_query = queries[partner * PITCH + d];
                EACH(j, 4) {
                    const float4 row = s[(4 * d + j) * QUADS + quad];
                    by_key = fma(splat4(part4(key, j)), row, by_key);
                    by_query = fma(splat4(part4(query, j)), row, by_query);
                    other_by_key = fma(splat4(part4(other_key, j)), row, other_by_key);
                    other_by_query = fma(splat4(part4(other_query, j)), row, other_by_query);
                }
            }
            residuals[partner * QUADS + quad] = other_by_key;
            written[partner * QUADS + quad] = other_by_query;
            BARRIER();

            const int own = i * QUADS + quad;
            by_query = of_state.x * (by_query + written[own]);
            residuals[own] = value_weight * value + of_state.y * (by_key + residuals[own]);
            BARRIER();

            const float4 from_state = by_query;
            float4 u = splat4(0.0f);
            EACH_IN_TURNS(n, CHUNK / 4) {
                const float4 of_o = matrices[i * TOKEN_PITCH + n], of_m = matrices[(CHUNK + i) * TOKEN_PITCH + n];
                EACH(j, 4) {
                    const float4 r = residuals[(4 * n + j) * QUADS + quad];
                    u = fma(splat4(part4(of_m, j)), r, u);
                    by_query = fma(splat4(part4(of_o, j)), r, by_query);
                }
            }
            if (!is_finite(sum4(u))) {  // perhaps by a later token's NaN, which survives its weight of 0
                u = splat4(0.0f);
                by_query = from_state;
                EACH_IN_TURNS(j, CHUNK) if (j <= i) {
                    u += QUAD_FLOAT(matrices, (CHUNK + i) * TOKEN_PITCH, j) * residuals[j * QUADS + quad];
                    by_query += QUAD_FLOAT(matrices, i * TOKEN_PITCH, j) * residuals[j * QUADS + quad];
                }
            }
            written[own] = since * u;
            const int t = next - CHUNK + i, valid = t < span.count ? V - column : 0;
            ST_QUAD(result, ((span.first + t) * p.heads + head) * V + column, valid,
                    HAS(skip) ? factor * by_query + LD(skip, head) * value : factor * by_query);
            if (HAS(journal)) ST_QUAD(journal, journal_entry(PASS span, t) + JOURNAL_WRITTEN + head * V + column, valid, u);
            BARRIER();

            // A head's decay is dithered in pairs of chunks, and those of rows element by element (gates.h).
            const int step = next / CHUNK - 1;
            const float pair_decay = fabs(decay.x - 1.0f + decay.y) + fabs(next_decay.x - 1.0f + next_decay.y);
            shift = (step & 1) != 0 ? -shift : dither_if_faint(pair_decay, gate_shift(first_step, step, CEIL_DIV(span.count, CHUNK)));
            decay.y += shift;
            NO_UNROLL for (int first = 0; first < BLOCKS; first += AT_ONCE) {
                const int decays_at = ((span.chunk + next / CHUNK - 1) * p.heads + head) * WEIGHT_QUADS + CHUNK + 1;
                float4 added[4 * AT_ONCE], row_decays[2 * AT_ONCE];
                EACH(r, 4 * AT_ONCE) added[r] = splat4(0.0f);
                if (BY_ROW != 0) EACH(n, AT_ONCE) EACH(plane, 2) {
                    row_decays[2 * n + plane] = LD4(weights, 4 * (decays_at + plane * DECAY_QUADS + min((first + n) * CHUNK + i, DECAY_QUADS - 1)));
                }
                EACH_IN_TURNS(j, CHUNK) {
                    const float4 write = written[j * QUADS + quad];
                    EACH(n, AT_ONCE) {
                        const float4 key = keys[KEYS_TO_WRITE + j * PITCH + min((first + n) * CHUNK + i, KEY_QUADS - 1)];
                        EACH(r, 4) added[4 * n + r] = fma(splat4(part4(key, r)), write, added[4 * n + r]);
                    }
                }
                EACH(n, AT_ONCE) if (KEY_QUADS % CHUNK == 0 || (first + n) * CHUNK + i < KEY_QUADS) EACH(r, 4) {
                    const int at = (4 * ((first + n) * CHUNK + i) + r) * QUADS + quad;
                    if (BY_ROW != 0) decay = make2(part4(row_decays[2 * n], r), part4(row_decays[2 * n + 1], r));
                    if (BY_ROW != 0) s[at] = decayed_with_dither(s[at], decay, added[4 * n + r], dither_of(first_step + to_uint(step)));
                    else s[at] = decayed_by(s[at], decay, added[4 * n + r]);
                }
            }
        }
        BARRIER();

        if (LEAN == 0) {
            EACH(n, KEY_LOADS) EACH(kind, ROW_KINDS) share_rows(PASS kind, n, next_rows[n * ROW_KINDS + kind]);
        } else {
            NO_UNROLL for (int n = 0; n < KEY_LOADS; n++) EACH(kind, ROW_KINDS) share_rows(PASS kind, n, load_rows(PASS chunk, head, kind, n));
        }
        EACH(n, MATRIX_LOADS) {
            const int item = n * GROUP + LOCAL_ID;
            if (item < CHUNK * CHUNK / 2) matrices[item / (CHUNK / 4) * TOKEN_PITCH + item % (CHUNK / 4)] = next_matrices[n];
        }
        value = next_value;
        of_state = next_of_state;
        since = next_since;
        decay = next_decay;
        value_weight = as_float(next_outer.x);
        factor = as_float(next_outer.y);
        BARRIER();
    }

    for (int row = i; row < K; row += CHUNK) ST_QUAD(state, first_element + row * V, V - column, s[row * QUADS + quad]);
}
