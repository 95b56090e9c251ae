// `linear` (linear.h) on matrix units. x is float16, and weights are decoded to float16 once for each tile.
//
// Tiles DEPTH deep go through shared memory, and the next are loaded meanwhile. With two BUFFERS a turn
// needs one barrier. A subgroup owns OWN_ROWS x OWN_COLUMNS matrix tiles.

#define DEEP 1
#include "halves.h"
#include "strips.h"

#define QUADS CEIL_DIV(DEPTH, 8)
#define PITCH (QUADS + 1)
#define ROW_ITEMS CEIL_DIV(DEPTH, ITEM)
#define WEIGHT_LOADS CEIL_DIV(COLUMNS * ROW_ITEMS, GROUP)
#define X_LOADS CEIL_DIV(ROWS * QUADS, GROUP)
#define ACROSS CEIL_DIV(COLUMNS, OWN_COLUMNS * TILE)  // subgroups side by side
#define UNROLLED (TILE < 16 ? 1 : DEPTH / TILE)  // lavapipe, whose tiles are smaller, takes a minute to compile more
#define BUFFER_QUADS ((ROWS + COLUMNS) * PITCH)

INLINE uint2 in_order(uint2 pairs) {
    return QUANTISED ? make_uint2((pairs.x & 0xffffu) | pairs.y << 16, pairs.x >> 16 | (pairs.y & 0xffff0000u)) : pairs;
}

INLINE uint4 as_operands(Item item, int index, int eighth, float factor) {
    const uint2 scaling = half_scaling(item, index, eighth / 2, factor);
    const uint2 a = in_order(item_halves(item, 2 * eighth, scaling, factor)), b = in_order(item_halves(item, 2 * eighth + 1, scaling, factor));
    return make_uint4(a.x, a.y, b.x, b.y);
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
        factors[i] = weight_factor(PASS rows[i]);
    }

    // Each turn loads the tiles at k, multiplies those before them, and then stores the first.
    int current = 0;
    NO_UNROLL for (int k = first; k < end + DEPTH; k += DEPTH) {
        const int own = k + 8 * (LOCAL_ID % QUADS), index = k / ITEM + LOCAL_ID % ROW_ITEMS;
        EACH(i, X_LOADS) values[i] = own < end ? LDW4(x, starts[i] + own) : make_uint4(0u, 0u, 0u, 0u);
        EACH(i, WEIGHT_LOADS) items[i] = load_item(PASS rows[i], index);
        if (k > first) {
            NO_UNROLL for (int rolled = 0; rolled < DEPTH / TILE; rolled += UNROLLED) EACH(step, UNROLLED) {
                const int d = rolled + step;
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

    share_units(PASS t);
    NO_UNROLL for (int strip = 0; strip < OWN_ROWS; strip++) {
        EACH(m, OWN_ROWS) if (m == strip) EACH(n, OWN_COLUMNS) EACH(e, ELEMENTS)
            STRIP_WORD(0, SUBGROUP_ID / ACROSS * TILE + matrix_row(e), first_column + n * TILE + matrix_column(e)) = as_uint(ELEMENT(acc[m * OWN_COLUMNS + n], e));
        finish_strip(PASS t, strip);
    }
}
