// `linear` (linear.h) for many rows, in float32. Tiles of x and of decoded weights, 32 deep, go through
// shared memory, and the next are loaded meanwhile. An invocation owns OWN_ROWS rows and 4 * OWN_QUADS columns.

#include "linear.h"

#define PITCH 9  // quads: 32 floats, and one so that rows fall in different banks
#define ACROSS CEIL_DIV(COLUMNS, 4 * OWN_QUADS)  // invocations side by side
#define DOWN CEIL_DIV(GROUP, ACROSS)
#define OWN_ROWS CEIL_DIV(ROWS, DOWN)
#define ROW_ITEMS (32 / ITEM)
#define WEIGHT_LOADS CEIL_DIV(COLUMNS * ROW_ITEMS, GROUP)
#define X_LOADS CEIL_DIV(ROWS * 8, GROUP)
// Column n's place in shared memory: neighbouring invocations, four columns apart, read neighbouring rows.
#define PLACE(n) (ROWS + ((n) & 3) * (COLUMNS / 4) + ((n) >> 2))

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    const int across = LOCAL_ID % ACROSS, down = LOCAL_ID / ACROSS;
    const int first = t.split * p.stretch, end = t.first_weight < 0 ? first - 32 : min(p.depth, first + p.stretch);
    float4 acc[OWN_ROWS * OWN_QUADS], values[X_LOADS];
    Item items[WEIGHT_LOADS];
    int starts[X_LOADS];
    EACH(i, OWN_ROWS * OWN_QUADS) acc[i] = splat4(0.0f);
    share_codebook(PASS_ONLY);
    EACH(i, X_LOADS) starts[i] = x_start(PASS t, min((i * GROUP + LOCAL_ID) >> 3, ROWS - 1));

    // Each turn loads the tiles at k, multiplies those before them, and then stores the first.
    NO_UNROLL for (int k = first; k < end + 32; k += 32) {
        const int own = k + 4 * (LOCAL_ID & 7);
        EACH(i, X_LOADS) values[i] = LD_QUAD(x, starts[i] + own, p.depth - own);
        EACH(i, WEIGHT_LOADS) {
            const int at = i * GROUP + LOCAL_ID;
            items[i] = load_item(PASS weight_row(PASS t, at / ROW_ITEMS), k / ITEM + at % ROW_ITEMS);
        }
        if (k > first) {
            NO_UNROLL for (int q = 0; q < 8; q++) {
                float4 weights[4 * OWN_QUADS];
                EACH(n, 4 * OWN_QUADS) weights[n] = stage[PLACE(4 * (n / 4 * ACROSS + across) + n % 4) * PITCH + q];
                EACH(m, OWN_ROWS) {
                    const float4 row = stage[(m * DOWN + down) * PITCH + q];
                    EACH(n, OWN_QUADS) EACH(i, 4) {
                        const float4 column = make4(part4(weights[4 * n], i), part4(weights[4 * n + 1], i), part4(weights[4 * n + 2], i), part4(weights[4 * n + 3], i));
                        acc[m * OWN_QUADS + n] = fma(splat4(part4(row, i)), column, acc[m * OWN_QUADS + n]);
                    }
                }
            }
        }
        BARRIER();
        EACH(i, X_LOADS) {
            const int at = i * GROUP + LOCAL_ID;
            if (at < ROWS * 8) stage[(at >> 3) * PITCH + (at & 7)] = values[i];
        }
        EACH(i, WEIGHT_LOADS) {
            const int at = i * GROUP + LOCAL_ID, part = at % ROW_ITEMS;
            if (at < COLUMNS * ROW_ITEMS) EACH(q, ITEM_QUADS)
                stage[PLACE(at / ROW_ITEMS) * PITCH + part * ITEM_QUADS + q] = item_weights(PASS items[i], k / ITEM + part, q);
        }
        BARRIER();
    }
    if (t.first_weight < 0) return;
    NO_UNROLL for (int i = 0; i < OWN_ROWS * OWN_QUADS; i++) {
        const int m = i / OWN_QUADS * DOWN + down, n = 4 * (i % OWN_QUADS * ACROSS + across);
        float4 y = acc[0];
        EACH(j, OWN_ROWS * OWN_QUADS) y = i == j ? acc[j] : y;
        finish_in_tile(PASS t, m, n, y, early_in_tile(PASS t, m, n));
    }
}
