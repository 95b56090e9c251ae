// What the movers of delta_scan_matrix.cl do. They take the chunks in scratch order, from one span into
// the next, and hold each load in registers until the chunk before has been read from shared memory.
//
//   rows           shared, [k or q, CHUNK, KEY_PITCH]; with BY_ROW the blocks of `faded`, given as `prepared`
//   matrices       shared, [TILE j, MATRIX_PITCH], with the tiles side by side
//   token_weights  shared: the unit's `weights`
//   values         shared, [CHUNK, STAGED_PITCH]: the term of r that comes from v
//   staged         shared, [PARTS, CHUNK, STAGED_PITCH]: the computers' shares of the output
//
// `spans` has the spans, and from row p.chunks_at on their chunks.

#define MOVER (LOCAL_ID & (MOVERS - 1))

#include "../include/matrix.h"
#include "scan_values.h"
#include "solved.h"

#define KEY_QUADS (KP / 8)
#define KEY_PITCH (KEY_QUADS + 1)
#define MATRIX_PITCH (SOLVED_TILES * TILE_QUADS | 1)
#define STAGED_PITCH (QUADS + 1)

#define ROW_ITEMS ((BY_ROW != 0 ? FADED_BLOCKS : 2) * CHUNK * KEY_QUADS)
#define WEIGHT_ITEMS (CHUNK + 1 + DECAY_QUADS)
#define MATRIX_ITEMS (SOLVED_TILES * TILE * TILE_QUADS)
#define ROUNDS(items) CEIL_DIV(items, MOVERS)
// Gives its body the round `n` and this mover's item `i` in it.
#define EACH_ITEM(items) \
    UNROLL for (int n = 0, i = MOVER; n < ROUNDS(items); n++, i += MOVERS) if ((n + 1) * MOVERS <= (items) || i < (items))

// Where each thing waits in a mover's array `held`; the rows are at 0.
#define HELD_WEIGHTS ROUNDS(ROW_ITEMS)
#define HELD_MATRICES (HELD_WEIGHTS + ROUNDS(WEIGHT_ITEMS))
#define HELD_FACTORS (HELD_MATRICES + ROUNDS(MATRIX_ITEMS))  // of v in r, and of the output of the chunk before
#define HELD_WINDOW (HELD_FACTORS + RUN)
#define HELD_VALUES (HELD_WINDOW + WINDOW)
#define HELD_SKIPS (HELD_VALUES + RUN)
CONSTANT(HELD, HELD_SKIPS + RUN)

// It has no padding, which NVIDIA's compiler would carry along byte by byte.
struct Feed {
    uint4 tokens, upcoming;  // the first quad of window_chunk's row in `spans`, and of the next one's
    int window_chunk;        // the one whose inputs are held
    int chunk, last_chunk;   // the one whose rows are fetched next, and the group's last
    int head, key_head;
    int column, channel;  // the first of this mover's four, in v and in x
    float skip;
};
#ifndef GLSL
typedef struct Feed Feed;
#endif

// Loads run past the end of the work, where they take the last chunk again.
INLINE int row_of(CONTEXT Feed f, int chunk) { return p.chunks_at + min(chunk, f.last_chunk); }
INLINE int unit_of(CONTEXT Feed f, int chunk) { return clamp(chunk, 0, f.last_chunk) * p.heads + f.head; }

// Where item i of a chunk's rows is in `prepared`.
INLINE int item_at(CONTEXT Feed f, int chunk, int i) {
    if (BY_ROW != 0) return 8 * (unit_of(PASS f, chunk) * ROW_ITEMS + i);
    const int row = i / KEY_QUADS, first = (2 * min(chunk, f.last_chunk) * CHUNK * p.key_heads + f.key_head) * KP;
    return first + (2 * (row % CHUNK) + 1 - row / CHUNK) * p.key_heads * KP + i % KEY_QUADS * 8;
}

// Takes the inputs of the next chunk's v.
INLINE Feed fetch_window(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    f.window_chunk++;
    f.tokens = f.upcoming;
    f.upcoming = LDW4(spans, 12 * row_of(PASS f, f.window_chunk + 1));
    EACH(i, WINDOW) {
        const int token = to_int(f.tokens.x) + clamp(OWN_TOKEN + i - (W - 1), -to_int(f.tokens.z), to_int(f.tokens.y) - 1);
        held[HELD_WINDOW + i] = x_quad_bits(PASS token, f.channel, max(V - f.column, 1));
    }
    return f;
}

INLINE void convolve_held(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    float4 inputs[WINDOW], v[RUN];
    EACH(i, WINDOW) inputs[i] = x_quad_of(held[HELD_WINDOW + i]);
    convolve_window(PASS row_of(PASS f, f.window_chunk), f.tokens, f.channel, V - f.column, inputs, v);
    EACH(t, RUN) held[HELD_VALUES + t] = as_uint4(v[t]);
}

// Takes the next chunk's rows, matrices and weights too.
INLINE Feed fetch_all(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    const int unit = unit_of(PASS f, f.chunk);
    EACH_ITEM(ROW_ITEMS) held[n] = LDW4(prepared, item_at(PASS f, f.chunk, i));
    EACH(n, ROUNDS(MATRIX_ITEMS)) held[HELD_MATRICES + n] = LDW4(solved, 8 * (unit * MATRIX_ITEMS + min(n * MOVERS + MOVER, MATRIX_ITEMS - 1)));
    EACH(n, ROUNDS(WEIGHT_ITEMS)) held[HELD_WEIGHTS + n] = LDW4(weights, 4 * (unit * WEIGHT_QUADS + min(n * MOVERS + MOVER, WEIGHT_ITEMS - 1)));
    EACH(t, RUN) {
        held[HELD_FACTORS + t].x = LDW(weights, 4 * (unit * WEIGHT_QUADS + OWN_TOKEN + t));
        held[HELD_FACTORS + t].y = LDW(output_factors, unit_of(PASS f, f.chunk - 1) * CHUNK + OWN_TOKEN + t);
    }
    f.chunk++;
    return fetch_window(PASS f, held);
}

// Puts what is held into shared memory.
INLINE void share_held(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    EACH_ITEM(ROW_ITEMS) rows[i / KEY_QUADS * KEY_PITCH + i % KEY_QUADS] = held[n];
    EACH_ITEM(MATRIX_ITEMS) matrices[i % TILE * MATRIX_PITCH + i / TILE] = held[HELD_MATRICES + n];
    EACH_ITEM(WEIGHT_ITEMS) token_weights[i] = as_float4(held[HELD_WEIGHTS + n]);
    EACH(t, RUN) {
        const float4 v = first_of(as_float4(held[HELD_VALUES + t]), V % COLUMNS == 0 ? 4 : V - f.column);
        if (OWNS_VALUES) values[(OWN_TOKEN + t) * STAGED_PITCH + OWN_QUAD] = as_float(held[HELD_FACTORS + t].x) * v;
        if (HAS(skip)) held[HELD_SKIPS + t] = as_uint4(f.skip * v);
    }
}

INLINE void gather_outputs(CONTEXT uint4 held[HELD], INOUT float4 outputs[RUN]) {
    EACH(t, RUN) {
        const int at = (OWN_TOKEN + t) * STAGED_PITCH + OWN_QUAD;
        outputs[t] = PARTS > 1 ? staged[at] + staged[(PARTS - 1) * CHUNK * STAGED_PITCH + at] : staged[at];
        outputs[t] *= as_float(held[HELD_FACTORS + t].y);
        if (HAS(skip)) outputs[t] += as_float4(held[HELD_SKIPS + t]);
    }
}

// For the chunk that starts at `first_token` and has `count` tokens or CHUNK.
INLINE void store_outputs(CONTEXT Feed f, int first_token, int count, float4 outputs[RUN]) {
    EACH(t, RUN) {
        const int token = OWN_TOKEN + t, valid = OWNS_VALUES && token < count ? V - f.column : 0;
        ST_QUAD(result, ((first_token + token) * p.heads + f.head) * V + f.column, valid, outputs[t]);
    }
}

// Starts the loads for `chunk`, the group's first.
INLINE Feed start_feed(CONTEXT int head, int first_column, int chunk, int last_chunk, INOUT uint4 held[HELD]) {
    const uint4 tokens = LDW4(spans, 12 * (p.chunks_at + chunk));
    const int key_head = head / (p.heads / p.key_heads), column = first_column + 4 * OWN_QUAD;
    const int channel = value_channel(PASS head, column < V ? column : 0);
    const Feed f = {tokens, tokens, chunk - 1, chunk, last_chunk, head, key_head, column, channel, HAS(skip) ? LD(skip, head) : 0.0f};
    return fetch_all(PASS f, held);
}
