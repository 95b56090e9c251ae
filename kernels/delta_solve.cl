// Every chunk's triangular system at once (include/solve.h), from `prepared` (delta_prepare.cl).
// A work-group owns one key head of one chunk, so its products serve all that head's value heads.

#include "include/solve.h"

#define QUADS CEIL_DIV(K, 4)
#define PITCH (QUADS | 1)  // odd, so that rows fall in different banks

KERNEL {
    const int key_head = GROUP_ID % p.key_heads, stride = 2 * p.key_heads * K + p.heads * V;
    const Span span = load_span(PASS GROUP_ID / p.key_heads);
    // rows = | k | q |, each [CHUNK, PITCH]
    for (int i = LOCAL_ID; i < 2 * CHUNK * QUADS; i += GROUP) {
        const int row = i / QUADS, channel = i % QUADS * 4, head = row < CHUNK ? p.key_heads + key_head : key_head;
        const int at = (span.chunk * CHUNK + row % CHUNK) * stride + head * K + channel;
        rows[row * PITCH + i % QUADS] = LD_QUAD(prepared, at, K - channel);
    }
    BARRIER();
    for (int pair = LOCAL_ID; pair < CHUNK * CHUNK; pair += GROUP) {
        const int i = pair / CHUNK, j = pair % CHUNK;
        float4 by_key = splat4(0.0f), by_query = splat4(0.0f);
        for (int d = 0; d < QUADS && j <= i; d++) {
            by_key = fma(rows[i * PITCH + d], rows[j * PITCH + d], by_key);
            by_query = fma(rows[(CHUNK + i) * PITCH + d], rows[j * PITCH + d], by_query);
        }
        gram[pair] = sum4(by_key);
        gram[CHUNK * CHUNK + pair] = sum4(by_query);
    }
    solve_heads(PASS span, key_head);
}
