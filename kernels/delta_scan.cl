// Carries S through all of a span's chunks in one launch, in float32 (formulas in include/solve.h).
//
// A work-group owns COLUMNS columns of one head's S, in shared memory. For each chunk, invocation
// (i, quad) computes four columns of token i's r, u and output, and then 4 x 4 blocks of S.

#include "include/gates.h"
#include "include/quads.h"
#include "include/spans.h"
#include "include/state_source.h"

#define QUADS (COLUMNS / 4)
#define KEY_QUADS CEIL_DIV(K, 4)
#define PITCH (KEY_QUADS | 1)  // odd, so that rows fall in different banks
#define LOADS CEIL_DIV(KEY_QUADS, QUADS)

KERNEL {
    const int tiles = CEIL_DIV(V, COLUMNS), head = GROUP_ID / tiles % p.heads;
    const Span span = load_span(PASS GROUP_ID / tiles / p.heads);
    const int key_head = head / (p.heads / p.key_heads), stride = 2 * p.key_heads * K + p.heads * V;
    const int i = LOCAL_ID / QUADS, quad = LOCAL_ID % QUADS, column = GROUP_ID % tiles * COLUMNS + 4 * quad;
    const int first_element = (span.row * p.heads + head) * K * V + column;

    for (int row = i; row < 4 * KEY_QUADS; row += CHUNK) {
        s[row * QUADS + quad] = LD_STATE_QUAD(STARTS_FRESH(span), first_element + row * V, row < K ? V - column : 0);
    }

    for (int done = 0; done < span.count; done += CHUNK) {
        const int chunk = span.chunk + done / CHUNK, unit = chunk * p.heads + head;
        const int token = (chunk * CHUNK + i) * stride;
        UNROLL for (int n = 0; n < LOADS; n++) {
            const int d = n * QUADS + quad;
            if (d < KEY_QUADS) {
                queries[i * PITCH + d] = LD_QUAD(prepared, token + key_head * K + 4 * d, K - 4 * d);
                keys[i * PITCH + d] = LD_QUAD(prepared, token + (p.key_heads + key_head) * K + 4 * d, K - 4 * d);
            }
        }
        UNROLL for (int n = 0; n < CEIL_DIV(2 * CHUNK, QUADS); n++) {
            const int at = n * GROUP + LOCAL_ID;
            if (at < 2 * CHUNK * CHUNK) matrices[at] = LD(solved, 2 * unit * CHUNK * CHUNK + at);
        }
        const float4 value = LD_QUAD(prepared, token + 2 * p.key_heads * K + head * V + column, V - column);
        const float4 weight = LD4(weights, 4 * (unit * (CHUNK + 1) + i));
        const float2 decay = LD4(weights, 4 * (unit * (CHUNK + 1) + CHUNK)).xy;
        const float until = LD(reach, unit * CHUNK + i);
        BARRIER();

        float4 by_key = splat4(0.0f), by_query = splat4(0.0f);
        for (int d = 0; d < KEY_QUADS; d++) {
            const float4 key = keys[i * PITCH + d], query = queries[i * PITCH + d];
            UNROLL for (int j = 0; j < 4; j++) {
                const float4 row = s[(4 * d + j) * QUADS + quad];
                by_key = fma(splat4(part4(key, j)), row, by_key);
                by_query = fma(splat4(part4(query, j)), row, by_query);
            }
        }
        residuals[LOCAL_ID] = weight.x * value + weight.y * by_key;
        BARRIER();

        float4 u = splat4(0.0f);
        UNROLL for (int j = 0; j < CHUNK; j++) u = fma(splat4(matrices[j * CHUNK + i]), residuals[j * QUADS + quad], u);
        written[LOCAL_ID] = u;
        written[GROUP + LOCAL_ID] = weight.w * u;
        BARRIER();

        by_query *= until;
        UNROLL for (int j = 0; j < CHUNK; j++) {
            by_query = fma(splat4(matrices[(CHUNK + j) * CHUNK + i]), written[j * QUADS + quad], by_query);
        }
        const int valid = done + i < span.count ? V - column : 0;
        ST_QUAD(result, ((span.first + done + i) * p.heads + head) * V + column, valid, weight.z * by_query);
        for (int d = i; d < KEY_QUADS; d += CHUNK) {
            float4 block[4];
            UNROLL for (int r = 0; r < 4; r++) block[r] = splat4(0.0f);
            UNROLL for (int j = 0; j < CHUNK; j++) {
                const float4 key = keys[j * PITCH + d], faded = written[GROUP + j * QUADS + quad];
                UNROLL for (int r = 0; r < 4; r++) block[r] = fma(splat4(part4(key, r)), faded, block[r]);
            }
            UNROLL for (int r = 0; r < 4; r++) {
                const int at = (4 * d + r) * QUADS + quad;
                s[at] = decayed_by(s[at], decay) + block[r];
            }
        }
        BARRIER();
    }

    for (int row = i; row < K; row += CHUNK) ST_QUAD(state, first_element + row * V, V - column, s[row * QUADS + quad]);
}
