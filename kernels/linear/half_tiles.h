// Takes tiles of x, which is float16, and of weights decoded to float16 to shared memory, DEPTH deep.
//
// A kernel calls START_TILES once. Each turn then loads the tiles at k, multiplies those before them,
// and stores the first. It defines LINE_OF(n), the line of `stage` for column n; rows come first.

#include "halves.h"
#include "units.h"

#define QUADS CEIL_DIV(DEPTH, 8)
#define PITCH (QUADS + 1)
#define ROW_ITEMS CEIL_DIV(DEPTH, ITEM)
#define WEIGHT_LOADS CEIL_DIV(COLUMNS * ROW_ITEMS, GROUP)
#define X_LOADS CEIL_DIV(ROWS * QUADS, GROUP)

INLINE uint2 in_order(uint2 pairs) {
    return QUANTISED ? make_uint2((pairs.x & 0xffffu) | pairs.y << 16, pairs.x >> 16 | (pairs.y & 0xffff0000u)) : pairs;
}

INLINE uint4 as_operands(CONTEXT Item item, int index, int eighth, float factor) {
    const uint2 scaling = half_scaling(item, index, eighth / 2, factor);
    const uint2 a = in_order(item_halves(PASS item, 2 * eighth, scaling, factor)), b = in_order(item_halves(PASS item, 2 * eighth + 1, scaling, factor));
    return make_uint4(a.x, a.y, b.x, b.y);
}

#define START_TILES(t)                                                                            \
    uint4 values[X_LOADS];                                                                        \
    Item items[WEIGHT_LOADS];                                                                     \
    int starts[X_LOADS], rows[WEIGHT_LOADS];                                                      \
    float factors[WEIGHT_LOADS];                                                                  \
    share_codebook(PASS_ONLY);                                                                    \
    EACH(i, X_LOADS) starts[i] = x_start(PASS t, min((i * GROUP + LOCAL_ID) / QUADS, ROWS - 1));  \
    EACH(i, WEIGHT_LOADS) rows[i] = weight_row(PASS t, (i * GROUP + LOCAL_ID) / ROW_ITEMS);       \
    EACH(i, WEIGHT_LOADS) factors[i] = weight_factor(PASS rows[i])

#define LOAD_TILES(k, end)                                                                        \
    const int own = (k) + 8 * (LOCAL_ID % QUADS), index = (k) / ITEM + LOCAL_ID % ROW_ITEMS;      \
    EACH(i, X_LOADS) values[i] = own < (end) ? LDW4(x, starts[i] + own) : make_uint4(0u, 0u, 0u, 0u); \
    EACH(i, WEIGHT_LOADS) items[i] = load_item(PASS rows[i], index)

// Each quad goes through the macro `changed` on its way.
#define STORE_TILES(changed)                                                                      \
    EACH(i, X_LOADS) {                                                                            \
        const int at = i * GROUP + LOCAL_ID;                                                      \
        if (ROWS * QUADS % GROUP == 0 || at < ROWS * QUADS) stage[at / QUADS * PITCH + at % QUADS] = changed(values[i], true); \
    }                                                                                             \
    EACH(i, WEIGHT_LOADS) {                                                                       \
        const int at = i * GROUP + LOCAL_ID, place = LINE_OF(at / ROW_ITEMS) * PITCH + at % ROW_ITEMS * (ITEM / 8); \
        if (COLUMNS * ROW_ITEMS % GROUP == 0 || at < COLUMNS * ROW_ITEMS)                         \
            EACH(eighth, ITEM / 8) stage[place + eighth] = changed(as_operands(PASS items[i], index, eighth, factors[i]), false); \
    }
