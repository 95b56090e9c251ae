// `linear` (linear.h) on matrix units. x is float16, and weights are decoded to float16 once for each tile.
// With X_UNITS or WEIGHT_UNITS, each row of that operand ends with a float32 power of two, in whose units
// the row fits float16's range. x is already stored in them.
//
// Tiles DEPTH deep go through shared memory, and the next are loaded meanwhile. With two BUFFERS a turn
// needs one barrier. A subgroup owns OWN_ROWS x OWN_COLUMNS matrix tiles.

#include "../include/matrix.h"
#include "linear.h"

#define QUADS CEIL_DIV(DEPTH, 8)
#define PITCH (QUADS + 1)
#define ROW_ITEMS CEIL_DIV(DEPTH, ITEM)
#define WEIGHT_LOADS CEIL_DIV(COLUMNS * ROW_ITEMS, GROUP)
#define X_LOADS CEIL_DIV(ROWS * QUADS, GROUP)
#define ACROSS CEIL_DIV(COLUMNS, OWN_COLUMNS * TILE)  // subgroups side by side
// At the end `stage` has the units, and then one row of every subgroup's tiles at a time.
#define STRIP ((ROWS + COLUMNS) / 4)
#define STRIP_PITCH (COLUMNS / 4 + 2)
#define BUFFER_QUADS ((ROWS + COLUMNS) * PITCH)

INLINE float weight_unit(CONTEXT int row) {
    return WEIGHT_UNITS == 0 ? 1.0f : as_float(LDW(weight, (row + 1) * p.weight_stride - 4 / TYPE_BYTES(weight_type)));
}

INLINE uint4 as_operands(Item item, int index, int eighth, float factor) {
    if (weight_type == TYPE_F16) return item.first;
    const float4 a = item_weights(item, index, 2 * eighth, factor), b = item_weights(item, index, 2 * eighth + 1, factor);
    return make_uint4(pack_operands(a.x, a.y), pack_operands(a.z, a.w), pack_operands(b.x, b.y), pack_operands(b.z, b.w));
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (t.first_weight < 0) return;
    const int first_row = SUBGROUP_ID / ACROSS * OWN_ROWS * TILE, first_column = SUBGROUP_ID % ACROSS * OWN_COLUMNS * TILE;
    const int first = t.split * p.stretch, end = min(p.depth, first + p.stretch);
    MatrixC acc[OWN_ROWS * OWN_COLUMNS];
    uint4 values[X_LOADS];
    Item items[WEIGHT_LOADS];
    int starts[X_LOADS], rows[WEIGHT_LOADS];
    float factors[WEIGHT_LOADS];
    EACH(i, OWN_ROWS * OWN_COLUMNS) acc[i] = matrix_fill(0.0f);
    EACH(i, X_LOADS) starts[i] = x_start(PASS t, min((i * GROUP + LOCAL_ID) / QUADS, ROWS - 1));
    EACH(i, WEIGHT_LOADS) {
        rows[i] = weight_row(PASS t, (i * GROUP + LOCAL_ID) / ROW_ITEMS);
        factors[i] = as_float(0x7f000000u - as_uint(weight_unit(PASS rows[i])));
    }

    // Each turn loads the tiles at k, multiplies those before them, and then stores the first.
    int current = 0;
    NO_UNROLL for (int k = first; k < end + DEPTH; k += DEPTH) {
        const int own = k + 8 * (LOCAL_ID % QUADS), index = k / ITEM + LOCAL_ID % ROW_ITEMS;
        EACH(i, X_LOADS) values[i] = own < end ? LDW4(x, starts[i] + own) : make_uint4(0u, 0u, 0u, 0u);
        EACH(i, WEIGHT_LOADS) items[i] = load_item(PASS rows[i], index);
        if (k > first) {
            EACH(d, DEPTH / TILE) {
                MatrixA a[OWN_ROWS];
                EACH(m, OWN_ROWS) LOAD_A(a[m], stage, current + (first_row + m * TILE) * PITCH + d * TILE_QUADS, PITCH);
                EACH(n, OWN_COLUMNS) {
                    MatrixB b;
                    LOAD_B_T(b, stage, current + (ROWS + first_column + n * TILE) * PITCH + d * TILE_QUADS, PITCH);
                    EACH(m, OWN_ROWS) acc[m * OWN_COLUMNS + n] = matrix_mad(a[m], b, acc[m * OWN_COLUMNS + n]);
                }
            }
        }
        if (BUFFERS == 1) BARRIER();
        else current = BUFFER_QUADS - current;
        EACH(i, X_LOADS) {
            const int at = i * GROUP + LOCAL_ID;
            if (ROWS * QUADS % GROUP == 0 || at < ROWS * QUADS) stage[current + at / QUADS * PITCH + at % QUADS] = values[i];
        }
        EACH(i, WEIGHT_LOADS) {
            const int at = i * GROUP + LOCAL_ID, place = current + (ROWS + at / ROW_ITEMS) * PITCH + at % ROW_ITEMS * (ITEM / 8);
            if (COLUMNS * ROW_ITEMS % GROUP == 0 || at < COLUMNS * ROW_ITEMS)
                EACH(eighth, ITEM / 8) stage[place + eighth] = as_operands(items[i], index, eighth, factors[i]);
        }
        BARRIER();
    }

    for (int i = LOCAL_ID; i < ROWS + COLUMNS; i += GROUP) {
        float unit = 1.0f;
        if (i >= ROWS) unit = weight_unit(PASS weight_row(PASS t, i - ROWS));
        else if (X_UNITS != 0) unit = as_float(LDW(x, x_start(PASS t, i) + p.x_stride - 2));
        QUAD_WORD(stage, 0, i) = as_uint(unit);
    }
    EACH(m, OWN_ROWS) {
        EACH(n, OWN_COLUMNS) EACH(e, ELEMENTS) {
            const int row = SUBGROUP_ID / ACROSS * TILE + matrix_row(e);
            QUAD_WORD(stage, STRIP + row * STRIP_PITCH, first_column + n * TILE + matrix_column(e)) = as_uint(ELEMENT(acc[m * OWN_COLUMNS + n], e));
        }
        BARRIER();
        NO_UNROLL for (int i = LOCAL_ID; i < ROWS / OWN_ROWS * (COLUMNS / 4); i += GROUP) {
            const int line = i / CEIL_DIV(COLUMNS, 4), quad = i % CEIL_DIV(COLUMNS, 4), row = (line / TILE * OWN_ROWS + m) * TILE + line % TILE;
            const float4 y = as_float4(stage[STRIP + line * STRIP_PITCH + quad]) * as_float4(stage[ROWS / 4 + quad]);
            finish_in_tile(PASS t, row, 4 * quad, y * as_float(QUAD_WORD(stage, 0, row)));
        }
        BARRIER();
    }
}
