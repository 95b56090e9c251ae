// `linear` (linear.h) on matrix units that keep a tile as NVIDIA's mma.sync does. Weights are decoded
// straight into the registers of the A operand, and only x goes through shared memory.
//
// A row of that operand is spread over four lanes. Each lane takes whole items, so the depth is taken in
// another order, in which linear_prepare has written x. A round is the 64 floats or 128 quantised weights
// of a row that the lanes hold at once, and a phase is 64 of them.
//
// A subgroup owns OWN_ROWS tiles of x's rows and OWN_COLUMNS of weights, and takes every DEEP-th round.
// The next round of weights and the next phase of x are loaded meanwhile.

#include "halves.h"
#include "strips.h"

#define PHASES (QUANTISED ? 2 : 1)
#define ROUND (64 * PHASES)
#define LOADS (2 / PHASES)           // items of each row of weights in a round
#define LINES (2 * OWN_COLUMNS)      // a lane's rows of weights
#define ACROSS CEIL_DIV(COLUMNS, OWN_COLUMNS * TILE)  // subgroups side by side
#define DOWN CEIL_DIV(ROWS, OWN_ROWS * TILE)
#define QUADS (8 * DEEP)
#define PITCH (QUADS + 1)
#define X_LOADS CEIL_DIV(ROWS * QUADS, GROUP)

// The words are the top left, bottom left, top right and bottom right pairs.
INLINE MatrixA matrix_of_words(uint4 words) {
#ifdef GLSL
    MatrixA a;
    EACH(e, ELEMENTS) OPERAND_ELEMENT(a, e) = unpackFloat2x16(word_of(words, e / 2))[e % 2];
    return a;
#else
    return words;
#endif
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (t.first_weight < 0) return;
    const int first_column = SUBGROUP_ID % ACROSS * OWN_COLUMNS * TILE, down = SUBGROUP_ID / ACROSS % DOWN;
    const int slice = SUBGROUP_ID / (ACROSS * DOWN), first = t.split * p.stretch, end = min(p.depth, first + p.stretch);
    MatrixC acc[OWN_ROWS * OWN_COLUMNS];
    uint4 values[X_LOADS];
    Item next[LINES * LOADS];
    int starts[X_LOADS], rows[LINES];
    float factors[LINES];
    EACH(i, OWN_ROWS * OWN_COLUMNS) acc[i] = matrix_fill(0.0f);
    EACH(i, X_LOADS) starts[i] = x_start(PASS t, min((i * GROUP + LOCAL_ID) / QUADS, ROWS - 1));
    EACH(i, LINES) rows[i] = weight_row(PASS t, first_column + 8 * i + LANE_ID / 4);

#define INDEX(k) (((k) + slice * ROUND) / ITEM + LANE_ID % 4)
#define LOAD_WEIGHTS(k) EACH(i, LINES) EACH(load, LOADS) next[i * LOADS + load] = load_item(PASS rows[i], INDEX(k) + 4 * load)
#define LOAD_X(k, phase)                                                                                         \
    EACH(i, X_LOADS) {                                                                                           \
        const int quad = (i * GROUP + LOCAL_ID) % QUADS, own = (k) + quad / 8 * ROUND;                           \
        values[i] = own < end ? LDW4(x, starts[i] + own + 64 * (phase) + quad % 8 * 8) : make_uint4(0u, 0u, 0u, 0u); \
    }
#define STORE_X(buffer)                                                                                          \
    EACH(i, X_LOADS) {                                                                                           \
        const int at = i * GROUP + LOCAL_ID;                                                                     \
        if (ROWS * QUADS % GROUP == 0 || at < ROWS * QUADS) stage[(buffer) + at / QUADS * PITCH + at % QUADS] = values[i]; \
    }
    LOAD_WEIGHTS(first);
    LOAD_X(first, 0)
    EACH(i, LINES) factors[i] = weight_factor(PASS rows[i]);
    STORE_X(0)
    BARRIER();

    int current = 0;
    NO_UNROLL for (int k = first; k < end; k += DEEP * ROUND) {
        Item items[LINES * LOADS];
        uint2 scalings[LINES];
        EACH(i, LINES * LOADS) items[i] = next[i];
        EACH(phase, PHASES) {
            LOAD_X(phase == PHASES - 1 ? k + DEEP * ROUND : k, (phase + 1) % PHASES)
            if (phase == 0) { LOAD_WEIGHTS(k + DEEP * ROUND); }
            if (phase == 0 || SCALED_IN_HALVES) EACH(i, LINES) scalings[i] = half_scaling(items[i * LOADS], INDEX(k), phase, factors[i]);
            EACH(step, 4) {
                const int load = QUANTISED ? 0 : step / 2, q = QUANTISED ? 4 * phase + step : step % 2;
                MatrixA a[OWN_COLUMNS];
                EACH(n, OWN_COLUMNS) {
                    const uint2 top = item_halves(items[2 * n * LOADS + load], q, scalings[2 * n], factors[2 * n]);
                    const uint2 bottom = item_halves(items[(2 * n + 1) * LOADS + load], q, scalings[2 * n + 1], factors[2 * n + 1]);
                    a[n] = matrix_of_words(make_uint4(top.x, bottom.x, top.y, bottom.y));
                }
                EACH(m, OWN_ROWS) {
                    MatrixB b;
                    LOAD_B_T(b, stage, current + (down * OWN_ROWS + m) * TILE * PITCH + 8 * slice + 2 * step, PITCH);
                    EACH(n, OWN_COLUMNS) acc[m * OWN_COLUMNS + n] = matrix_mad(a[n], b, acc[m * OWN_COLUMNS + n]);
                }
            }
            current = ROWS * PITCH - current;
            STORE_X(current)
            BARRIER();
        }
    }

    share_units(PASS t);
    NO_UNROLL for (int strip = 0; strip < OWN_ROWS; strip++) {
        EACH(m, OWN_ROWS) if (m == strip) EACH(n, OWN_COLUMNS) EACH(e, ELEMENTS)
            STRIP_WORD(slice, down * TILE + matrix_column(e), first_column + n * TILE + matrix_row(e)) = as_uint(ELEMENT(acc[m * OWN_COLUMNS + n], e));
        finish_strip(PASS t, strip);
    }
}
