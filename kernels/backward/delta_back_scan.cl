// Carries S forward through a span's chunks, and beside that dS in reverse (chunks.h). It completes r and dw in
// `columns`, and keeps each chunk's S and dS in `states`. A work-group owns COLUMNS columns of one head, in one direction.
//
//   s        shared, [COLUMNS, PITCH quads]: S or dS, transposed
//   written  shared, [2, COLUMNS, CHUNK]: r or dw, and do

#include "chunks.h"
#include "span_ends.h"

#define PITCH (KP / 4 + (GROUP == 1 ? 4 : 1))
#define ELEMENT_OF_S(c, d) QUAD_FLOAT(s, (c) * PITCH, d)
#ifdef __AVX512F__
#define OWN 8  // columns whose sums are in registers
#else
#define OWN 4
#endif

// Completes r or dw, for OWN columns from `first` on, and a slice of the tokens from t on.
INLINE void read_state(CONTEXT int unit, int direction, int first_column, int first, int t) {
    const int reading = KEYS_AT(unit, READING_KEYS + direction) + t, own = (first_column + first) * CHUNK + t;
    Slice sums[OWN];
    EACH(c, OWN) sums[c] = LD_SCRATCH(columns, COLUMNS_AT(unit, direction) + own + c * CHUNK);
    NO_UNROLL for (int quad = 0; quad < KP / 4; quad += 4) EACH(n, 4) EACH(l, 4) {
        const Slice key = LD_SCRATCH(keys, reading + (4 * (quad + n) + l) * CHUNK);
        EACH(c, OWN) sums[c] += part4(s[(first + c) * PITCH + quad + n], l) * key;
    }
    EACH(c, OWN) {
        ST_SCRATCH(columns, COLUMNS_AT(unit, direction) + own + c * CHUNK, sums[c]);
        SHARED_SLICE(written, (first + c) * CHUNK + t) = sums[c];
        if (direction == REVERSE) {
            SHARED_SLICE(written, (COLUMNS + first + c) * CHUNK + t) = LD_SCRATCH(columns, COLUMNS_AT(unit, OUTPUT_GRADIENTS) + own + c * CHUNK);
        }
    }
}

// Asks a CPU's cache for the next chunk's keys, a share in each step of write_state.
INLINE void ask_for_keys(CONTEXT int unit, int direction, int step) {
    const int share = SLICE * CHUNK * OWN / COLUMNS;
    ASK_AHEAD(keys, KEYS_AT(unit, READING_KEYS + direction) + step * share, share);
    ASK_AHEAD(keys, KEYS_AT(unit, WRITING_KEYS + direction) + step * share, share);
    if (direction == REVERSE) ASK_AHEAD(keys, KEYS_AT(unit, FADED_QUERIES) + step * share, share);
}

// Takes a slice of the state's rows from d on past the chunk.
INLINE void write_state(CONTEXT int unit, int direction, int first_column, int d) {
    const Slice high = LD_SCRATCH(keys, KEYS_AT(unit, CHUNK_DECAY) + d), low = LD_SCRATCH(keys, KEYS_AT(unit, CHUNK_DECAY) + KP + d);
    Slice along[CHUNK], queries[CHUNK];
    EACH(t, CHUNK) {
        along[t] = LD_SCRATCH(keys, KEYS_AT(unit, WRITING_KEYS + direction) + t * KP + d);
        queries[t] = direction == REVERSE ? LD_SCRATCH(keys, KEYS_AT(unit, FADED_QUERIES) + t * KP + d) : splat(0.0f);
    }
    NO_UNROLL for (int first = 0; first < COLUMNS; first += OWN) {
        Slice sums[OWN];
        EACH(c, OWN) {
            const Slice value = SHARED_SLICE(s, 4 * (first + c) * PITCH + d);
            if (HAS(states)) ST_SCRATCH(states, STATE_AT(unit, direction, d) + (first_column + first + c) * 16, value);
            sums[c] = value * low;
        }
        ask_for_keys(PASS unit + (direction == FORWARD ? HEADS : -HEADS), direction, first / OWN * (KP / SLICE) + d / SLICE);
        EACH(t, CHUNK) EACH(c, OWN) sums[c] += part4(written[(first + c) * 4 + t / 4], t % 4) * along[t];
        if (direction == REVERSE) EACH(t, CHUNK) EACH(c, OWN) sums[c] += part4(written[(COLUMNS + first + c) * 4 + t / 4], t % 4) * queries[t];
        EACH(c, OWN) SHARED_SLICE(s, 4 * (first + c) * PITCH + d) = SHARED_SLICE(s, 4 * (first + c) * PITCH + d) * high + sums[c];
    }
}

KERNEL {
    const int tiles = VP / COLUMNS, directions = HAS(states) ? 2 : 1, first_column = GROUP_ID % tiles * COLUMNS;
    const int direction = GROUP_ID / tiles % directions, head = GROUP_ID / (tiles * directions) % HEADS;
    const Span span = load_span(PASS GROUP_ID / (tiles * directions) / HEADS);
    const int chunks = CEIL_DIV(span.count, CHUNK);

    NO_UNROLL for (int i = LOCAL_ID; i < KP * COLUMNS; i += GROUP) {
        const int d = i / COLUMNS, column = first_column + i % COLUMNS;
        ELEMENT_OF_S(i % COLUMNS, d) = d < K && column < V ? first_value(PASS span, direction, starts_at_cut(span, direction), (head * K + d) * V + column) : 0.0f;
    }
    BARRIER();
    NO_UNROLL for (int done = 0; done < chunks; done++) {
        const int unit = (span.chunk + (direction == FORWARD ? done : chunks - 1 - done)) * HEADS + head;
        NO_UNROLL for (int i = LOCAL_ID * SLICE; i < COLUMNS / OWN * CHUNK; i += GROUP * SLICE) {
            read_state(PASS unit, direction, first_column, i / CHUNK * OWN, i % CHUNK);
        }
        BARRIER();
        EACH_SLICE(d, KP) write_state(PASS unit, direction, first_column, d);
        BARRIER();
    }
    NO_UNROLL for (int i = LOCAL_ID; i < K * COLUMNS; i += GROUP) {
        const int d = i / COLUMNS, column = first_column + i % COLUMNS;
        if (column < V) store_last_value(PASS span, direction, ends_at_cut(span, direction), (head * K + d) * V + column, ELEMENT_OF_S(i % COLUMNS, d));
    }
}
