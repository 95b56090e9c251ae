// What the movers of delta_back_scan_matrix.cl do: the second half of a work-group, with a subgroup for each that
// computes. They hold a step's loads in registers until the step before has been read from shared memory.
//
//   step_rows      shared, [q or k, STEP, ROW_PITCH]
//   step_matrices  shared, [TILE j, MATRIX_PITCH], with the tiles side by side
//   step_weights   shared, [STEP + 1]
//   values         shared, [STEP, VALUE_PITCH]: v, or do over its power. The step replaces them with r or dw.
//   value_powers   shared: that power, for each subgroup's columns

#include "matrix_chunks.h"

#define MOVERS (GROUP / 2)
#define COLUMN_TILES (MOVERS / SUBGROUP)
#define COLUMNS (COLUMN_TILES * TILE)
#define OWN_TILE (SUBGROUP_ID & (COLUMN_TILES - 1))
#define IN_HEAD(column) (V % COLUMNS == 0 || (column) < V)

#define ROW_PITCH (KEY_QUADS + 1)
#define MATRIX_PITCH (2 * MATRIX_QUADS / TILE + 1)
#define VALUE_PITCH (COLUMNS / 4 + 1)

// A mover has RUNS runs of eight of its subgroup's columns.
#define RUNS (STEP * TILE_QUADS / SUBGROUP)
#define RUN_TOKEN(n) (((n) * SUBGROUP + LANE_ID) / TILE_QUADS)
#define RUN_COLUMN (LANE_ID % TILE_QUADS * 8)
#define VALUE_QUAD(i) values[RUN_TOKEN((i) / 2) * VALUE_PITCH + OWN_TILE * (TILE / 4) + RUN_COLUMN / 4 + (i) % 2]
CONSTANT(RUN_QUADS, 2 * RUNS)

// Where each thing waits in `held`. Only the reverse direction takes q and P.
#define ROW_ITEMS (STEP * KEY_QUADS)
#define MATRIX_ITEMS ((1 + direction) * MATRIX_QUADS)
#define HELD_ROWS(which) ((which) * ROUNDS(ROW_ITEMS))
#define HELD_MATRICES HELD_ROWS(2)
#define HELD_WEIGHTS (HELD_MATRICES + ROUNDS(2 * MATRIX_QUADS))
#define HELD_VALUES (HELD_WEIGHTS + 1)
#define HELD_POWER (HELD_VALUES + RUN_QUADS)
CONSTANT(HELD, HELD_POWER + 1)
#define EACH_ROW_ROUND EACH(which, 2) if (which == KEYS || direction == REVERSE) EACH(n, ROUNDS(ROW_ITEMS))
#define EACH_MATRIX_ROUND EACH(n, ROUNDS(2 * MATRIX_QUADS)) if (n * MOVERS < MATRIX_ITEMS)

// Starts the loads for the span's step `index`. Past the span's end, the last token stands in.
INLINE void fetch(CONTEXT Span span, int direction, int head, int key_head, int column, int index, INOUT uint4 held[HELD]) {
    const int chunk = span.chunk + index / STEPS, step = index % STEPS;
    const int unit = chunk * HEADS + head, key_unit = chunk * p.key_heads + key_head;
    EACH(n, RUNS) {
        const int t = min(index * STEP + RUN_TOKEN(n), span.count - 1);
        const int at = TOKEN_HEAD(span, t, head) * V + min(column, V - TILE) + RUN_COLUMN;
        held[HELD_VALUES + n] = direction == FORWARD ? LDW4(v, at) : LDW4(d_out, at);
    }
    EACH_ROW_ROUND held[HELD_ROWS(which) + n] = LOAD_ITEM(rows, ROW_AT(key_unit, which, step * STEP), n, ROW_ITEMS);
    EACH_MATRIX_ROUND held[HELD_MATRICES + n] = LOAD_ITEM(matrices, MATRICES_AT(unit, step), n, MATRIX_ITEMS);
    held[HELD_WEIGHTS] = LDW4(weights, WEIGHTS_AT(unit, step, direction, ITEM(0, STEP + 1)));
}

// Turns the held runs into floats, and stores the power of do.
INLINE void unpack_values(CONTEXT int unit, int direction, int step, int column, INOUT uint4 held[HELD]) {
    const int type = direction == FORWARD ? v_type : d_out_type;
    float4 quads[RUN_QUADS], sizes = splat4(0.0f);
    EACH(i, RUN_QUADS) {
        quads[i] = i % 2 == 0 ? first_four(type, held[HELD_VALUES + i / 2]) : last_four(type, held[HELD_VALUES + i / 2]);
        sizes = fmax(sizes, fabs(quads[i]));
    }
    const float2 scaling = direction == FORWARD ? make2(1.0f, 1.0f) : subgroup_scaling(max4(sizes), OPERAND_EXPONENT);
    EACH(i, RUN_QUADS) held[HELD_VALUES + i] = as_uint4(quads[i] * scaling.x);
    held[HELD_POWER].x = as_uint(scaling.y);
    if (direction == REVERSE && IN_HEAD(column) && LANE_ID == 0) ST(powers, POWERS_AT(unit, column) + OUTPUT_POWER(step), scaling.y);
}

// Puts what is held into shared memory.
INLINE void share(CONTEXT int direction, uint4 held[HELD]) {
    EACH_ROW_ROUND {
        if (HAS_ITEM(n, ROW_ITEMS)) step_rows[which * STEP * ROW_PITCH + PLACE_OF_ITEM(n, KEY_QUADS, ROW_PITCH, 1)] = held[HELD_ROWS(which) + n];
    }
    EACH_MATRIX_ROUND {
        if (HAS_ITEM(n, MATRIX_ITEMS)) step_matrices[PLACE_OF_ITEM(n, TILE, 1, MATRIX_PITCH)] = held[HELD_MATRICES + n];
    }
    if (MOVER <= STEP) step_weights[MOVER] = as_float4(held[HELD_WEIGHTS]);
    EACH(i, RUN_QUADS) VALUE_QUAD(i) = as_float4(held[HELD_VALUES + i]);
    if (direction == REVERSE && LANE_ID == 0) value_powers[OWN_TILE] = as_float(held[HELD_POWER].x);
}

// Stores a step's r or dw, and their power.
INLINE void store_solved(CONTEXT int unit, int direction, int step, int column, float4 quads[RUN_QUADS]) {
    float4 sizes = splat4(0.0f);
    EACH(i, RUN_QUADS) sizes = fmax(sizes, fabs(quads[i]));
    const float2 scaling = subgroup_scaling(max4(sizes), OPERAND_EXPONENT);
    EACH(n, RUNS) {
        const int at = COLUMNS_AT(unit, direction, step * STEP + RUN_TOKEN(n)) + column + RUN_COLUMN;
        STW4(columns, at, operand_quad(quads[2 * n] * scaling.x, quads[2 * n + 1] * scaling.x));
    }
    if (LANE_ID == 0) ST(powers, POWERS_AT(unit, column) + COLUMNS_POWER(direction, step), scaling.y);
}
