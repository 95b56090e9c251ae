// What delta_scan_matrix.cl does only in PTX, for NVIDIA's OpenCL.
//
//   LOOP_FOR_EACH_ROLE  Subgroups may reach a barrier from different places. So each role gets a copy of
//                       the loop, and needs no registers for the other's values.
//   IN_THIS_PHASE       is true, but keeps the compiler from moving arithmetic into another phase.
//   look_ahead          asks the cache for a later chunk, so that its loads will not wait for memory.

#include "scan_feed.h"
#include "scan_values.h"

#ifdef GLSL
#define LOOP_FOR_EACH_ROLE false
#define ROLE_BARRIER BARRIER
#define IN_THIS_PHASE true
#define look_ahead(chunk, first_token, last_token, head, key_head, first_column)
#else
#define LOOP_FOR_EACH_ROLE true
#define ROLE_BARRIER() asm volatile("barrier.sync 0;" ::: "memory")
#define IN_THIS_PHASE (PARTS == 1 || is_true(p.heads))

INLINE bool is_true(int value) {
    asm volatile("mov.s32 %0, %0;" : "+r"(value));
    return value != 0;
}

#define PREFETCH(b, i) asm volatile("prefetch.global.L2 [%0];" ::"l"(ADDRESS(b, i)))
// The movers share out the lines of 128 bytes among so many quads.
#define PREFETCH_QUADS(b, first, quads) \
    EACH(n, CEIL_DIV(quads, 8 * MOVERS)) PREFETCH(b, (first) + 16 / TYPE_BYTES(b##_type) * min(8 * (n * MOVERS + MOVER), (quads) - 1));

// For a chunk's scratch, and for x from `first_token` on, up to `last_token`.
INLINE void look_ahead(CONTEXT int chunk, int first_token, int last_token, int head, int key_head, int first_column) {
    if (MOVER < CHUNK) PREFETCH(x, x_index(PASS min(first_token + MOVER, last_token), value_channel(PASS head, first_column)));
    if (first_column > 0) return;  // the rest is the same for all of a head's groups
    const int unit = chunk * p.heads + head;
    PREFETCH_QUADS(prepared, rows_at(PASS chunk, head, key_head), ROW_ITEMS)
    PREFETCH_QUADS(solved, 8 * unit * MATRIX_ITEMS, MATRIX_ITEMS)
    PREFETCH_QUADS(weights, 4 * unit * WEIGHT_QUADS, WEIGHT_QUADS)
}
#endif
