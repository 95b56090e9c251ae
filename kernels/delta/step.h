// What delta_step.cl and delta_verify.cl share.
//
// A work-group owns COLUMNS columns of one head's S. An invocation keeps four adjacent columns of
// every LANES-th row in registers, so a subgroup's loads are contiguous.
//
// A token waits in the shared array `qkv` as ITEMS floats, | q | k | this group's part of v |, each of which is
// one channel. The invocations take them in ROUNDS.

#include "../conv/conv_input.h"
#include "../include/gates.h"
#include "../include/journal.h"
#include "../include/scaling.h"

#define QUADS (COLUMNS / 4)
#define LANES (GROUP / QUADS)
#define ROWS CEIL_DIV(K, LANES)
#define SUMS (2 * QUADS + 1)  // quads: S^T k, S^T q, and the products of q and k
#define ITEMS (2 * K + COLUMNS)
#define ROUNDS CEIL_DIV(ITEMS, GROUP)

// q and k are normalised only after their products, so one with an element above this is first made smaller by
// a power of two. The shared array `sizes` has the bits of each one's largest such element, or of 1.
#define LARGE 1e4f
INLINE float shrink_of(CONTEXT int which) { return NORM != 0 ? power_scaling(as_float(sizes[which]), 0).x : 1.0f; }

// The place of item i among all heads' q, k or v.
INLINE int place_of(CONTEXT int i, int head, int key_head, int first_column) {
    return i < 2 * K ? key_head * K + i % K : head * V + min(first_column + i - 2 * K, V - 1);
}

// Adds up the invocations' sums over their rows, into the shared array `totals`. The whole group makes the call.
INLINE void add_up(CONTEXT float4 by_key, float4 by_query, float4 products) {
    const int quad = LOCAL_ID % QUADS, lane = LOCAL_ID / QUADS;
    partial[lane * SUMS + quad] = by_key;
    partial[lane * SUMS + QUADS + quad] = by_query;
    if (quad == 0) partial[lane * SUMS + 2 * QUADS] = products;
    BARRIER();
    EACH(n, CEIL_DIV(4 * SUMS, GROUP)) {
        const int i = n * GROUP + LOCAL_ID;
        if (i < 4 * SUMS) {
            float4 sums = splat4(0.0f);  // four chains
            EACH(l, LANES) sums = make4(sums.y, sums.z, sums.w, sums.x + QUAD_FLOAT(partial, l * SUMS, i));
            QUAD_FLOAT(totals, 0, i) = sum4(sums);
        }
    }
    BARRIER();
}
