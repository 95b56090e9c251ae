// Carries S through all of a span's chunks in one launch, in float32 (formulas in solve.h).
//
// A work-group owns COLUMNS columns of one head's S, in shared memory. For each chunk, invocation
// (i, quad) computes four columns of token i's r, u and output, and then 4 x 4 blocks of S. Shared
// memory sets the pace, so tokens i and i + CHUNK / 2 pair up for k S and q S: each takes half of
// the rows for both. A chunk's inputs are fetched while the one before is computed.

#include "../include/gates.h"
#include "../include/quads.h"
#include "../include/spans.h"
#include "state_source.h"

#define QUADS (COLUMNS / 4)
#define KEY_QUADS (CEIL_DIV(K, 8) * 2)
#define PITCH (KEY_QUADS + 1)  // odd, so that rows fall in different banks
#define TOKEN_PITCH (CHUNK / 4 + 1)
#define KEY_LOADS CEIL_DIV(CHUNK * KEY_QUADS, GROUP)
#define MATRIX_LOADS CEIL_DIV(CHUNK * CHUNK / 2, GROUP)
#define BLOCKS CEIL_DIV(KEY_QUADS, CHUNK)

// sum + the row of M (which = 0) or P for token i, times the chunk's rows of `terms`.
#define ADD_TRIANGLE(sum, which, terms)                                                     \
    EACH(n, CHUNK / 4) {                                                                    \
        const float4 entries = matrices[((which) * CHUNK + i) * TOKEN_PITCH + n];           \
        EACH(j, 4) sum = fma(splat4(part4(entries, j)), terms[(4 * n + j) * QUADS + quad], sum); \
    }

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
        float4 next_q[KEY_LOADS], next_k[KEY_LOADS], next_matrices[MATRIX_LOADS];
        EACH(n, KEY_LOADS) {
            const int item = n * GROUP + LOCAL_ID, row = item % KEY_QUADS * 4;
            const int at = (chunk * CHUNK + min(item / KEY_QUADS, CHUNK - 1)) * stride + key_head * K + row;
            next_q[n] = LD_QUAD(prepared, at, K - row);
            next_k[n] = LD_QUAD(prepared, at + p.key_heads * K, K - row);
        }
        EACH(n, MATRIX_LOADS) {
            next_matrices[n] = LD4(solved, 2 * unit * CHUNK * CHUNK + 4 * min(n * GROUP + LOCAL_ID, CHUNK * CHUNK / 2 - 1));
        }
        const float4 next_value = LD_QUAD(prepared, (chunk * CHUNK + i) * stride + 2 * p.key_heads * K + head * V + column, V - column);
        const float4 next_weight = LD4(weights, 4 * (unit * (CHUNK + 1) + i));
        const float2 next_decay = LD4(weights, 4 * (unit * (CHUNK + 1) + CHUNK)).xy;
        const float next_factor = LD(output_factors, unit * CHUNK + i);

        if (next > 0) {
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
            ADD_TRIANGLE(u, 0, residuals);
            written[own] = u;
            written[GROUP + own] = weight.w * u;
            BARRIER();

            ADD_TRIANGLE(by_query, 1, written);
            const int t = next - CHUNK + i;
            ST_QUAD(result, ((span.first + t) * p.heads + head) * V + column, t < span.count ? V - column : 0,
                    HAS(skip) ? factor * by_query + LD(skip, head) * value : factor * by_query);

            float4 added[4 * BLOCKS];
            EACH(r, 4 * BLOCKS) added[r] = splat4(0.0f);
            EACH(j, CHUNK) {
                const float4 faded = written[GROUP + j * QUADS + quad];
                EACH(n, BLOCKS) {
                    const float4 key = keys[j * PITCH + min(n * CHUNK + i, KEY_QUADS - 1)];
                    EACH(r, 4) added[4 * n + r] = fma(splat4(part4(key, r)), faded, added[4 * n + r]);
                }
            }
            EACH(n, BLOCKS) if (KEY_QUADS % CHUNK == 0 || n * CHUNK + i < KEY_QUADS) EACH(r, 4) {
                const int at = (4 * (n * CHUNK + i) + r) * QUADS + quad;
                s[at] = decayed_by(s[at], decay) + added[4 * n + r];
            }
        }
        BARRIER();

        EACH(n, KEY_LOADS) {
            const int item = n * GROUP + LOCAL_ID, at = item / KEY_QUADS * PITCH + item % KEY_QUADS;
            if (item < CHUNK * KEY_QUADS) {
                queries[at] = next_q[n];
                keys[at] = next_k[n];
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
