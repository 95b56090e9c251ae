// Carries S through all of a span's chunks in one launch, in float32 (formulas in solved.h).
//
// A work-group owns COLUMNS columns of one head's S, in shared memory. For each chunk, invocation
// (i, quad) computes four columns of token i's r, u and output, and then 4 x 4 blocks of S. Shared
// memory sets the pace, so tokens i and i + CHUNK / 2 pair up for k S and q S: each takes half of
// the rows for both. A chunk's inputs are fetched while the one before is computed.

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

#define KEYS_TO_WRITE (BY_ROW != 0 ? CHUNK * PITCH : 0)  // where they are in `keys`

KERNEL {
    const int tiles = CEIL_DIV(V, COLUMNS), head = GROUP_ID / tiles % p.heads;
    const Span span = load_span(PASS GROUP_ID / tiles / p.heads);
    if (span.left == 0) return;
    const int key_head = head / (p.heads / p.key_heads), stride = 2 * p.key_heads * K + p.heads * V;
    // Neighbours share a quad or a token, which lets one access to shared memory serve more of them.
    const int i = LOCAL_ID / (2 * QUADS) * 2 + (LOCAL_ID & 1), quad = LOCAL_ID / 2 % QUADS;
    const int partner = i ^ CHUNK / 2, first_quad = i < CHUNK / 2 ? 0 : KEY_QUADS / 2;
    const int column = GROUP_ID % tiles * COLUMNS + 4 * quad;
    const int first_element = (span.row * p.heads + head) * K * V + column;

    EACH(n, 4 * BLOCKS) {
        const int row = n * CHUNK + i;
        const float4 value = LD_STATE_QUAD(STARTS_FRESH(span), first_element + row * V, row < K ? V - column : 0);
        if (row < 4 * KEY_QUADS) s[row * QUADS + quad] = value;
    }

    float4 value, weight;
    float2 decay;
    float factor;
    NO_UNROLL for (int next = 0; next < span.count + CHUNK && span.count > 0; next += CHUNK) {
        // The last round has nothing to fetch, and takes its own chunk again.
        const int chunk = span.chunk + min(next, span.count - 1) / CHUNK, unit = chunk * p.heads + head;
        float4 next_q[KEY_LOADS], next_k[KEY_LOADS], next_to_write[KEY_LOADS], next_matrices[MATRIX_LOADS];
        EACH(n, KEY_LOADS) {
            const int item = n * GROUP + LOCAL_ID, token = min(item / KEY_QUADS, CHUNK - 1), row = item % KEY_QUADS * 4;
            if (BY_ROW != 0) {
                const int at = (unit * FADED_BLOCKS * CHUNK + token) * K + row;
                next_k[n] = LD_QUAD(faded, at, K - row);
                next_q[n] = LD_QUAD(faded, at + CHUNK * K, K - row);
                next_to_write[n] = LD_QUAD(faded, at + 2 * CHUNK * K, K - row);
            } else {
                const int at = (chunk * CHUNK + token) * stride + key_head * K + row;
                next_q[n] = LD_QUAD(prepared, at, K - row);
                next_k[n] = LD_QUAD(prepared, at + p.key_heads * K, K - row);
            }
        }
        EACH(n, MATRIX_LOADS) {
            next_matrices[n] = LD4(solved, 2 * unit * CHUNK * CHUNK + 4 * min(n * GROUP + LOCAL_ID, CHUNK * CHUNK / 2 - 1));
        }
        const float4 next_value = LD_QUAD(prepared, (chunk * CHUNK + i) * stride + 2 * p.key_heads * K + head * V + column, V - column);
        const float4 next_weight = LD4(weights, 4 * (unit * WEIGHT_QUADS + i));
        const float2 next_decay = LD4(weights, 4 * (unit * WEIGHT_QUADS + CHUNK)).xy;
        const float next_factor = LD(output_factors, unit * CHUNK + i);

        if (next > 0) {
            float4 row_decays[2 * BLOCKS];
            if (BY_ROW != 0) EACH(n, BLOCKS) EACH(plane, 2) {
                const int first = ((span.chunk + next / CHUNK - 1) * p.heads + head) * WEIGHT_QUADS + CHUNK + 1;
                row_decays[2 * n + plane] = LD4(weights, 4 * (first + plane * DECAY_QUADS + min(n * CHUNK + i, DECAY_QUADS - 1)));
            }

            float4 by_key = splat4(0.0f), by_query = by_key, other_by_key = by_key, other_by_query = by_key;
            EACH(n, KEY_QUADS / 2) {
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
            by_query = weight.z * (by_query + written[own]);
            residuals[own] = weight.x * value + weight.y * (by_key + residuals[own]);
            BARRIER();

            float4 u = splat4(0.0f);
            EACH(n, CHUNK / 4) {
                const float4 of_m = matrices[i * TOKEN_PITCH + n], of_o = matrices[(CHUNK + i) * TOKEN_PITCH + n];
                EACH(j, 4) {
                    const float4 r = residuals[(4 * n + j) * QUADS + quad];
                    u = fma(splat4(part4(of_m, j)), r, u);
                    by_query = fma(splat4(part4(of_o, j)), r, by_query);
                }
            }
            written[own] = weight.w * u;
            const int t = next - CHUNK + i, valid = t < span.count ? V - column : 0;
            ST_QUAD(result, ((span.first + t) * p.heads + head) * V + column, valid,
                    HAS(skip) ? factor * by_query + LD(skip, head) * value : factor * by_query);
            if (HAS(journal)) ST_QUAD(journal, journal_entry(PASS span, t) + JOURNAL_WRITTEN + head * V + column, valid, u);
            BARRIER();

            float4 added[4 * BLOCKS];
            EACH(r, 4 * BLOCKS) added[r] = splat4(0.0f);
            EACH(j, CHUNK) {
                const float4 write = written[j * QUADS + quad];
                EACH(n, BLOCKS) {
                    const float4 key = keys[KEYS_TO_WRITE + j * PITCH + min(n * CHUNK + i, KEY_QUADS - 1)];
                    EACH(r, 4) added[4 * n + r] = fma(splat4(part4(key, r)), write, added[4 * n + r]);
                }
            }
            EACH(n, BLOCKS) if (KEY_QUADS % CHUNK == 0 || n * CHUNK + i < KEY_QUADS) EACH(r, 4) {
                const int at = (4 * (n * CHUNK + i) + r) * QUADS + quad;
                if (BY_ROW != 0) decay = make2(part4(row_decays[2 * n], r), part4(row_decays[2 * n + 1], r));
                s[at] = decayed_by(s[at], decay) + added[4 * n + r];
            }
        }
        BARRIER();

        EACH(n, KEY_LOADS) {
            const int item = n * GROUP + LOCAL_ID, at = item / KEY_QUADS * PITCH + item % KEY_QUADS;
            if (item < CHUNK * KEY_QUADS) {
                queries[at] = next_q[n];
                keys[at] = next_k[n];
                if (BY_ROW != 0) keys[KEYS_TO_WRITE + at] = next_to_write[n];
            }
        }
        EACH(n, MATRIX_LOADS) {
            const int item = n * GROUP + LOCAL_ID, j = item % CHUNK;
            if (item < CHUNK * CHUNK / 2) EACH(r, 4) {
                QUAD_FLOAT(matrices, (item / CHUNK * 4 + r) * TOKEN_PITCH, j) = part4(next_matrices[n], r);
            }
        }
        value = next_value;
        weight = next_weight;
        decay = next_decay;
        factor = next_factor;
        BARRIER();
    }

    for (int row = i; row < K; row += CHUNK) ST_QUAD(state, first_element + row * V, V - column, s[row * QUADS + quad]);
}
