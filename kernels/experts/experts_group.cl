// Sorts the rows of `chosen` (experts_route.cl) by expert, into linear.h's `routes` with tiles of p.tile rows.
//
// It runs twice. Without `routes` it counts each expert's rows into `counts`; with them it places the rows,
// in their own order. A work-group owns an expert, and an invocation a stretch of the rows.

#include "../include/quads.h"

KERNEL {
    const int stretch = CEIL_DIV(p.rows, GROUP), first = LOCAL_ID * stretch, end = min(p.rows, first + stretch);
    int own = 0, before = 0, total = 0;
    for (int row = first; row < end; row++) own += LDI(chosen, 2 * row) == GROUP_ID ? 1 : 0;
    found[LOCAL_ID] = own;
    BARRIER();
    for (int i = 0; i < GROUP; i++) {
        before += i < LOCAL_ID ? found[i] : 0;
        total += found[i];
    }
    if (!HAS(routes)) {
        if (LOCAL_ID == 0) STW(counts, GROUP_ID, to_uint(total));
        return;
    }
    int first_tile = 0;
    for (int e = 0; e < GROUP_ID; e++) first_tile += CEIL_DIV(LDI(counts, e), p.tile);
    const int tiles = CEIL_DIV(total, p.tile), pitch = 1 + p.tile, start = first_tile * pitch;
    for (int row = first; row < end; row++) {
        if (LDI(chosen, 2 * row) == GROUP_ID) {
            STW(routes, start + before / p.tile * pitch + 1 + before % p.tile, to_uint(row));
            before++;
        }
    }
    for (int i = LOCAL_ID; i < tiles; i += GROUP) STW(routes, start + i * pitch, to_uint(GROUP_ID));
    for (int i = total + LOCAL_ID; i < tiles * p.tile; i += GROUP) STW(routes, start + i / p.tile * pitch + 1 + i % p.tile, 0xffffffffu);
    // The last expert's group makes the tiles that are left over idle.
    for (int i = first_tile + tiles + LOCAL_ID; GROUP_ID == p.groups - 1 && i < p.tiles; i += GROUP) STW(routes, i * pitch, 0xffffffffu);
    BARRIER();  // without it, PoCL compiles the loops above into stores out of bounds
}
