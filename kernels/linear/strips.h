// How the kernels on matrix units end. `stage` then has the units of the tile's rows and columns, and a
// strip: one row of every subgroup's matrix tiles, as DEEP slices that are added up.

#include "../include/matrix.h"
#include "units.h"

#define STRIP ((ROWS + COLUMNS) / 4)
#define STRIP_LINES (ROWS / OWN_ROWS)
#define STRIP_PITCH (COLUMNS / 4 + 1)
#define STRIP_QUADS (STRIP_LINES * CEIL_DIV(COLUMNS, 4))
#define STRIP_WORD(slice, line, column) QUAD_WORD(stage, STRIP + ((slice) * STRIP_LINES + (line)) * STRIP_PITCH, column)

// The whole group calls it, once each has written its part of the strip of the subgroups' m-th rows.
INLINE void finish_strip(CONTEXT Tile t, int m) {
#define STRIP_ITEM(n) min((n) * GROUP + LOCAL_ID, STRIP_QUADS - 1)
#define ROW_OF(line) (((line) / TILE * OWN_ROWS + m) * TILE + (line) % TILE)
    float4 added[CEIL_DIV(STRIP_QUADS, GROUP)];
    EACH(n, CEIL_DIV(STRIP_QUADS, GROUP))
        added[n] = early_in_tile(PASS t, ROW_OF(STRIP_ITEM(n) / CEIL_DIV(COLUMNS, 4)), STRIP_ITEM(n) % CEIL_DIV(COLUMNS, 4) * 4);
    BARRIER();
    EACH(n, CEIL_DIV(STRIP_QUADS, GROUP)) {
        const int line = STRIP_ITEM(n) / CEIL_DIV(COLUMNS, 4), quad = STRIP_ITEM(n) % CEIL_DIV(COLUMNS, 4);
        float4 y = as_float4(stage[STRIP + line * STRIP_PITCH + quad]);
        EACH(slice, DEEP - 1) y += as_float4(stage[STRIP + ((slice + 1) * STRIP_LINES + line) * STRIP_PITCH + quad]);
        y = y * as_float4(stage[ROWS / 4 + quad]) * as_float(QUAD_WORD(stage, 0, ROW_OF(line)));
        if (n * GROUP + LOCAL_ID < STRIP_QUADS) finish_in_tile(PASS t, ROW_OF(line), 4 * quad, y, added[n]);
    }
    BARRIER();
}
