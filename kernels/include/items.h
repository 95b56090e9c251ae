// MOVERS invocations share out `count` items in rounds. An invocation that has none in the last round gets the last item.

#include "quads.h"

#define MOVER (LOCAL_ID & (MOVERS - 1))
#define ROUNDS(count) CEIL_DIV(count, MOVERS)
#define IS_WHOLE(n, count) (((n) + 1) * MOVERS <= (count))
#define HAS_ITEM(n, count) (IS_WHOLE(n, count) || (n) * MOVERS + MOVER < (count))
#define ITEM(n, count) (IS_WHOLE(n, count) ? (n) * MOVERS + MOVER : min((n) * MOVERS + MOVER, (count) - 1))

// The item of round n, among quads that start at element `first` of the buffer b.
#define LOAD_ITEM(b, first, n, count) \
    (IS_WHOLE(n, count) ? LDW4_PAST(b, (first) + 16 / TYPE_BYTES(b##_type) * MOVER, (n) * MOVERS) : LDW4_PAST(b, first, ITEM(n, count)))

// Where it goes, if items come in runs of `width`: each run is `down` further, and each item in a run `across`.
#define GRID_PLACE(item, width, down, across) ((item) / (width) * (down) + (item) % (width) * (across))
#define PLACE_OF_ITEM(n, width, down, across)                                                          \
    (MOVERS % (width) == 0 ? GRID_PLACE(MOVER, width, down, across) + (n) * (MOVERS / (width) * (down)) \
                           : GRID_PLACE((n) * MOVERS + MOVER, width, down, across))
