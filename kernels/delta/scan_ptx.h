// What delta_scan_matrix.cl does only in PTX, for NVIDIA's OpenCL.
//
//   LOOP_FOR_EACH_ROLE  Subgroups may reach a barrier from different places. So each role gets a copy of
//                       the loop, and needs no registers for the other's values.
//   IN_THIS_PHASE       is true, but keeps the compiler from moving arithmetic into another phase.
//   look_ahead          asks the cache for a later chunk, so that its loads will not wait for memory.

#include "scan_feed.h"

#ifdef GLSL
#define LOOP_FOR_EACH_ROLE false
#define ROLE_BARRIER BARRIER
#define IN_THIS_PHASE true
#define look_ahead(f)
#else
#define LOOP_FOR_EACH_ROLE true
#define ROLE_BARRIER() asm volatile("barrier.sync 0;" ::: "memory")
#define IN_THIS_PHASE (PARTS == 1 || is_true(p.heads))

INLINE bool is_true(int value) {
    asm volatile("mov.s32 %0, %0;" : "+r"(value));
    return value != 0;
}

#define PREFETCH(b, i) asm volatile("prefetch.global.L2 [%0];" ::"l"(ADDRESS(b, i)))

INLINE void look_ahead(CONTEXT Feed f) {
    const int unit = unit_of(PASS f, f.chunk + 1), last_token = to_int(f.tokens.y + f.tokens.w) - 1;
    EACH_ITEM(CHUNK) PREFETCH(x, x_index(PASS to_int(f.tokens.x) + min(2 * CHUNK + i, last_token), f.channel));
    if (f.column >= COLUMNS) return;  // the rest is the same for all of a head's groups
    EACH_ITEM(ROW_ITEMS / 8) PREFETCH(prepared, item_at(PASS f, f.chunk + 1, 8 * i));
    EACH_ITEM(MATRIX_ITEMS / 8) PREFETCH(solved, 8 * (unit * MATRIX_ITEMS + 8 * i));
    EACH_ITEM(WEIGHT_ITEMS / 4 + 1) PREFETCH(weights, 4 * (unit * WEIGHT_QUADS + min(4 * i, WEIGHT_ITEMS - 1)));
    if (MOVER == 0) PREFETCH(output_factors, unit * CHUNK);
}
#endif
