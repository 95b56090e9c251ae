// What delta_scan_matrix.cl does only in PTX, for NVIDIA's OpenCL.
//
//   LOOP_FOR_EACH_ROLE  Subgroups may reach a barrier from different places. So each role gets a copy of
//                       the loop, and needs no registers for the other's values.
//   IN_THIS_PHASE       is true, but keeps the compiler from moving arithmetic into another phase.
//   COPIES              Rows and matrices go straight into shared memory, which spares the pipeline that
//                       the computers' loads wait in. Keys start in the second phase and the rest in the third.
//   look_ahead          asks the cache for a later chunk, so that its loads will not wait for memory.

#include "scan_feed.h"

#ifdef GLSL
#define LOOP_FOR_EACH_ROLE false
#define ROLE_BARRIER BARRIER
#define IN_THIS_PHASE true
#define copy_keys(f)
#define copy_rest(f)
#define AWAIT_COPIES(pending)
#define look_ahead(f)
#else
#define LOOP_FOR_EACH_ROLE true
#define ROLE_BARRIER() asm volatile("barrier.sync 0;" ::: "memory")
#define IN_THIS_PHASE (PARTS == 1 || is_true(p.heads))

INLINE bool is_true(int value) {
    asm volatile("mov.s32 %0, %0;" : "+r"(value));
    return value != 0;
}

#define KEY_ITEMS ((1 + BY_ROW) * CHUNK * KEY_QUADS)
#define COPY(array, place, b, i) \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(SHARED_ADDRESS(array, place)), "l"(ADDRESS(b, i)) : "memory")
#define END_COPIES() asm volatile("cp.async.commit_group;" ::: "memory")
// Until only the last `pending` calls of the two below are left.
#define AWAIT_COPIES(pending) if (COPIES) asm volatile("cp.async.wait_group " #pending ";" ::: "memory")

// These two are for the chunk that was last fetched.
INLINE void copy_keys(CONTEXT Feed f) {
    if (!COPIES) return;
    EACH_ITEM(KEY_ITEMS) COPY(rows, ROW_PLACE(i), prepared, item_at(PASS f, f.chunk - 1, i));
    END_COPIES();
}

INLINE void copy_rest(CONTEXT Feed f) {
    if (!COPIES) return;
    EACH_ITEM(ROW_ITEMS - KEY_ITEMS) COPY(rows, ROW_PLACE(KEY_ITEMS + i), prepared, item_at(PASS f, f.chunk - 1, KEY_ITEMS + i));
    EACH_ITEM(MATRIX_ITEMS) COPY(matrices, MATRIX_PLACE(i), solved, 8 * (unit_of(PASS f, f.chunk - 1) * MATRIX_ITEMS + i));
    END_COPIES();
}

#define PREFETCH(b, i) asm volatile("prefetch.global.L2 [%0];" ::"l"(ADDRESS(b, i)))

INLINE void look_ahead(CONTEXT Feed f) {
    const int unit = unit_of(PASS f, f.chunk + 1), last_token = to_int(f.tokens.y + f.tokens.w) - 1;
    EACH_ITEM(ROW_ITEMS / 8) PREFETCH(prepared, item_at(PASS f, f.chunk + 1, 8 * i));
    EACH_ITEM(MATRIX_ITEMS / 8) PREFETCH(solved, 8 * (unit * MATRIX_ITEMS + 8 * i));
    EACH_ITEM(WEIGHT_ITEMS / 4 + 1) PREFETCH(weights, 4 * (unit * WEIGHT_QUADS + min(4 * i, WEIGHT_ITEMS - 1)));
    if (MOVER == 0) PREFETCH(output_factors, unit * CHUNK);
    EACH_ITEM(CHUNK) PREFETCH(x, x_index(PASS to_int(f.tokens.x) + min(2 * CHUNK + i, last_token), f.channel));
}
#endif
