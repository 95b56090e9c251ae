// Passes a chunk's rows of k and then of q through `stage`, as [2 CHUNK, PITCH], a slice of channels at a time.

#include "solve.h"

#define SLICE_QUADS (GROUP > CHUNK ? 8 : 4)  // a small group must leave shared memory for many others
#define PITCH (SLICE_QUADS + 1)  // odd, so that rows fall in different banks
#define SLICE_LOADS CEIL_DIV(2 * CHUNK * SLICE_QUADS, GROUP)

// Where the row of this invocation's load n starts in `prepared`.
INLINE int slice_row(CONTEXT int n) {
    const int row = (n * GROUP + LOCAL_ID) / SLICE_QUADS;
    return PREPARED_AT(row < CHUNK ? 1 : 0, row % CHUNK);
}

// Puts slice `slice` of the rows that were loaded into `stage`, between barriers.
#define STAGE_SLICE(loaded, slice)                                                                        \
    BARRIER();                                                                                            \
    EACH(n, SLICE_LOADS) {                                                                                \
        const int item = n * GROUP + LOCAL_ID;                                                            \
        if (item < 2 * CHUNK * SLICE_QUADS)                                                               \
            stage[item / SLICE_QUADS * PITCH + item % SLICE_QUADS] = loaded[(slice) * SLICE_LOADS + n];   \
    }                                                                                                     \
    BARRIER();
