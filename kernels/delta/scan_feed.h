// What the movers of delta_scan_matrix.cl do. They take the chunks in scratch order, from one span into
// the next, and hold each load in registers until shared memory has room for it. What a chunk's first
// phase reads is called early, and the rest late.
//
//   early  keys [CHUNK, KEY_PITCH], token_weights, and `values` (scan_values.h)
//   late   queries [CHUNK, KEY_PITCH] and matrices [TILE j, MATRIX_PITCH], whose tiles lie side by side
//   out    staged [PARTS, CHUNK, STAGED_PITCH]
//
// With BY_ROW, `prepared` is `faded`: `keys` has its first two blocks, and `queries` the other three.
// `spans` has the spans, and from row p.chunks_at on their chunks.

#define MOVER (LOCAL_ID & (MOVERS - 1))

#include "../include/matrix.h"
#include "scan_values.h"
#include "solved.h"

#define KEY_QUADS (KP / 8)
#define KEY_PITCH (KEY_QUADS + 1)
#define MATRIX_PITCH (SOLVED_TILES * TILE_QUADS | 1)

#define EARLY_ITEMS ((BY_ROW != 0 ? 2 : 1) * CHUNK * KEY_QUADS)
#define LATE_ITEMS ((BY_ROW != 0 ? 3 : 1) * CHUNK * KEY_QUADS)
#define WEIGHT_ITEMS (CHUNK + 1 + DECAY_QUADS)
#define MATRIX_ITEMS (SOLVED_TILES * TILE * TILE_QUADS)
#define ROUNDS(items) CEIL_DIV(items, MOVERS)
// Gives its body the round `n` and this mover's item `i` in it.
#define EACH_ITEM(items) \
    UNROLL for (int n = 0, i = MOVER; n < ROUNDS(items); n++, i += MOVERS) if ((n + 1) * MOVERS <= (items) || i < (items))

// Where each thing waits in a mover's array `held`; the keys are at 0.
#define HELD_WEIGHTS ROUNDS(EARLY_ITEMS)
#define HELD_WINDOW (HELD_WEIGHTS + ROUNDS(WEIGHT_ITEMS))
#define HELD_LATE (HELD_WINDOW + WINDOW)
#define HELD_MATRICES (HELD_LATE + ROUNDS(LATE_ITEMS))
#define HELD_FACTORS (HELD_MATRICES + ROUNDS(MATRIX_ITEMS))  // of v in r, and of the output
#define HELD_SKIPS (HELD_FACTORS + RUN)                      // skip v, for the newest chunk and the staged one
CONSTANT(HELD, HELD_SKIPS + 2 * RUN)

struct Feed {
    int head, column;        // the first of this mover's four
    int chunk, last_chunk;   // the one whose early loads are held, and the group's last
    uint4 tokens, upcoming;  // the first quad of that chunk's row in `spans`, and of the next one's
    int first_token, count;  // of the chunk whose output is staged
    float skip;
};
#ifndef GLSL
typedef struct Feed Feed;
#endif

// Loads run past the end of the work, where they take the last chunk again.
INLINE int row_of(CONTEXT Feed f, int chunk) { return p.chunks_at + min(chunk, f.last_chunk); }
INLINE int unit_of(CONTEXT Feed f, int chunk) { return clamp(chunk, 0, f.last_chunk) * p.heads + f.head; }
INLINE int own_channel(CONTEXT Feed f) { return value_channel(PASS f.head, f.column < V ? f.column : 0); }

// Where item i of the early or the late rows is in `prepared`.
INLINE int item_at(CONTEXT Feed f, bool late, int i) {
    if (BY_ROW != 0) return 8 * (unit_of(PASS f, f.chunk) * (EARLY_ITEMS + LATE_ITEMS) + (late ? EARLY_ITEMS : 0) + i);
    const int token = min(f.chunk, f.last_chunk) * CHUNK + i / KEY_QUADS;
    return ((2 * token + (late ? 0 : 1)) * p.key_heads + f.head / (p.heads / p.key_heads)) * KP + i % KEY_QUADS * 8;
}

// Moves on to the next chunk.
INLINE Feed fetch_early(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    f.chunk++;
    f.tokens = f.upcoming;
    f.upcoming = LDW4(spans, 12 * row_of(PASS f, f.chunk + 1));
    const int first_weight = unit_of(PASS f, f.chunk) * WEIGHT_QUADS;
    EACH_ITEM(EARLY_ITEMS) held[n] = LDW4(prepared, item_at(PASS f, false, i));
    EACH(n, ROUNDS(WEIGHT_ITEMS)) held[HELD_WEIGHTS + n] = LDW4(weights, 4 * (first_weight + min(n * MOVERS + MOVER, WEIGHT_ITEMS - 1)));
    EACH(t, RUN) held[HELD_FACTORS + t].x = LDW(weights, 4 * (first_weight + OWN_TOKEN + t));
    EACH(i, WINDOW) {
        const int token = to_int(f.tokens.x) + clamp(OWN_TOKEN + i - (W - 1), -to_int(f.tokens.z), to_int(f.tokens.y) - 1);
        held[HELD_WINDOW + i] = x_quad_bits(PASS token, own_channel(PASS f), max(V - f.column, 1));
    }
    return f;
}

// The output factors are those of the chunk before, which is stored when these loads are.
INLINE void fetch_late(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    EACH_ITEM(LATE_ITEMS) held[HELD_LATE + n] = LDW4(prepared, item_at(PASS f, true, i));
    EACH(n, ROUNDS(MATRIX_ITEMS)) {
        held[HELD_MATRICES + n] = LDW4(solved, 8 * (unit_of(PASS f, f.chunk) * MATRIX_ITEMS + min(n * MOVERS + MOVER, MATRIX_ITEMS - 1)));
    }
    EACH(t, RUN) held[HELD_FACTORS + t].y = LDW(output_factors, unit_of(PASS f, f.chunk - 1) * CHUNK + OWN_TOKEN + t);
}

// All of a chunk's loads start together, before its longest wait, since some drivers' barriers wait for them.
INLINE Feed feed_early(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    const int row = row_of(PASS f, f.chunk);
    const uint4 tokens = f.tokens;
    float4 inputs[WINDOW], v[RUN];
    float factors[RUN];
    EACH_ITEM(EARLY_ITEMS) keys[i / KEY_QUADS * KEY_PITCH + i % KEY_QUADS] = held[n];
    EACH_ITEM(WEIGHT_ITEMS) token_weights[i] = as_float4(held[HELD_WEIGHTS + n]);
    EACH(i, WINDOW) inputs[i] = x_quad_of(held[HELD_WINDOW + i]);
    EACH(t, RUN) factors[t] = as_float(held[HELD_FACTORS + t].x);
    if (PARTS > 1) {
        fetch_late(PASS f, held);
        f = fetch_early(PASS f, held);
    }
    convolve_window(PASS row, tokens, own_channel(PASS f), V - f.column, inputs, v);
    EACH(t, RUN) {
        if (OWNS_VALUES) values[(OWN_TOKEN + t) * STAGED_PITCH + OWN_QUAD] = factors[t] * v[t];
        if (HAS(skip)) held[HELD_SKIPS + t] = as_uint4(f.skip * v[t]);
    }
    return f;
}

INLINE void store_outputs(CONTEXT Feed f, uint4 held[HELD]) {
    EACH(t, RUN) {
        const int token = OWN_TOKEN + t;
        float4 sum = staged[token * STAGED_PITCH + OWN_QUAD];
        if (PARTS > 1) sum += staged[(CHUNK + token) * STAGED_PITCH + OWN_QUAD];
        sum *= as_float(held[HELD_FACTORS + t].y);
        if (HAS(skip)) sum += as_float4(held[HELD_SKIPS + RUN + t]);
        ST_QUAD(result, ((f.first_token + token) * p.heads + f.head) * V + f.column, OWNS_VALUES && token < f.count ? V - f.column : 0, sum);
    }
}

// For the chunk that starts at `first_token` and has `count` tokens or CHUNK.
INLINE Feed feed_late(CONTEXT Feed f, int first_token, int count, INOUT uint4 held[HELD]) {
    store_outputs(PASS f, held);
    EACH_ITEM(LATE_ITEMS) queries[i / KEY_QUADS * KEY_PITCH + i % KEY_QUADS] = held[HELD_LATE + n];
    EACH_ITEM(MATRIX_ITEMS) matrices[i % TILE * MATRIX_PITCH + i / TILE] = held[HELD_MATRICES + n];
    if (HAS(skip)) EACH(t, RUN) held[HELD_SKIPS + RUN + t] = held[HELD_SKIPS + t];
    f.first_token = first_token;
    f.count = count;
    if (PARTS == 1) {
        f = fetch_early(PASS f, held);
        fetch_late(PASS f, held);
    }
    return f;
}

// Starts the loads for `chunk`, the group's first.
INLINE Feed start_feed(CONTEXT int head, int first_column, int chunk, int last_chunk, INOUT uint4 held[HELD]) {
    const uint4 tokens = LDW4(spans, 12 * (p.chunks_at + chunk));
    Feed f = {head, first_column + 4 * OWN_QUAD, chunk - 1, last_chunk, tokens, tokens, 0, 0, HAS(skip) ? LD(skip, head) : 0.0f};
    f = fetch_early(PASS f, held);
    if (PARTS == 1) fetch_late(PASS f, held);
    return f;
}
