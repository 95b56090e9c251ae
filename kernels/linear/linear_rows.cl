// `linear` (linear.h) for one row of x (operand.h), so ROWS is 1. It reads each weight straight into registers.
//
// x waits in shared memory, STAGE elements at a time. ALONG invocations go side by side along
// the depth, 32 weights each in a step, through OWN columns at once. The group has SETS such sets, and
// takes its COLUMNS columns in BATCHES. The next step's weights are always on their way.
// products.h has the arithmetic.

#include "head_norm.h"
#include "linear.h"

#define SETS max(1, GROUP / ALONG)
#define BATCHES max(1, COLUMNS / (SETS * OWN))
#define LOADS (32 / ITEM)  // items of a column in a step
#define STEPS max(1, STAGE / (32 * ALONG))
#define SHUFFLED max(1, min(ALONG, SUBGROUP))  // invocations whose sums are added before they reach shared memory
#define TERMS (ALONG / SHUFFLED)
#define SUM_AT(n) ((n) * (TERMS | 1))
#define SQUARES (GROUP / max(1, SUBGROUP))  // terms of the row's sum of squares
#define NORMS_ROWS (HAS(norm_weight) && HEADS == 1)
#define ROUNDS CEIL_DIV(STAGE, 8 * GROUP)  // in which an invocation stages 8 elements
CONSTANT(OWN_LOADS, OWN * LOADS)

#ifdef HAS_DOT
#define PITCH (STAGE / ITEM + 2)
#else
#define PITCH (STAGE / ITEM + 8 / ITEM_QUADS)
#endif
#define STAGED(m, part, item) stage[(part) * PITCH + (item)]

#include "products.h"

// Stages the row at `start` from element `first` on.
INLINE void stage_row(CONTEXT int start, int first) {
    float4 values[2 * ROUNDS];
    float own_squares = 0.0f;
#define K_OF(i) (first + 8 * ((i) / 2 * GROUP + LOCAL_ID) + 4 * ((i) % 2))
#define IS_STAGED(i) (STAGE % (8 * GROUP) == 0 || (i) / 2 * GROUP + LOCAL_ID < STAGE / 8)
    EACH(i, 2 * ROUNDS) {
        const int k = IS_STAGED(i) ? K_OF(i) : p.depth;
        const float4 plain = PLAIN_QUAD(start, k);
        own_squares += dot(plain, plain);
        values[i] = weighted(PASS plain, start, k);
    }
    find_head_squares(PASS start);
    EACH(i, ROUNDS) {
        const float2 factors = head_factors(PASS K_OF(2 * i));
        stage_eight(PASS 0, i * GROUP + LOCAL_ID, values[2 * i] * factors.x * factors.y, values[2 * i + 1] * factors.x * factors.y);
    }
    if (NORMS_ROWS) {
        const int lanes = max(1, SUBGROUP), term = LOCAL_ID / lanes;
        own_squares = shuffled_sum(PASS own_squares, lanes);
        if (LOCAL_ID % lanes == 0) row_squares[term] = first == 0 ? own_squares : row_squares[term] + own_squares;
    }
}

INLINE float total(CONTEXT int at) {
    float sum = 0.0f;
    for (int i = 0; i < TERMS; i++) sum += sums[at + i];
    return sum;
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (HAS(routes) && t.first_weight < 0) return;
    const int set = LOCAL_ID / ALONG, along = LOCAL_ID % ALONG;
    Item next[OWN_LOADS];
#define LOAD_STEP(first, batch, step)                                                                 \
    EACH(load, LOADS) EACH(n, OWN) next[load * OWN + n] = load_item(                                  \
        PASS weight_row(PASS t, ((batch) * SETS + set) * OWN + n), (first) / ITEM + ((step) * LOADS + load) * ALONG + along)
    LOAD_STEP(0, 0, 0);
    share_codebook(PASS_ONLY);
    const int own_column = LOCAL_ID % CEIL_DIV(COLUMNS, 4) * 4;
    const float4 added = early_in_tile(PASS t, 0, own_column);

    NO_UNROLL for (int first = 0; first < p.depth; first += STAGE) {
        stage_row(PASS x_start(PASS t, 0), first);
        BARRIER();
        NO_UNROLL for (int batch = 0; batch < BATCHES; batch++) {
            float acc[OWN_SUMS];
            EACH(i, OWN_SUMS) acc[i] = 0.0f;
            NO_UNROLL for (int step = 0; step < STEPS; step++) {
                Item items[OWN_LOADS];
                EACH(i, OWN_LOADS) items[i] = next[i];
                const bool ends_batch = step == STEPS - 1, ends_stage = ends_batch && batch == BATCHES - 1;
                if (!ends_stage || first + STAGE < p.depth) {
                    LOAD_STEP(ends_stage ? first + STAGE : first, ends_stage ? 0 : ends_batch ? batch + 1 : batch, ends_batch ? 0 : step + 1);
                }
                EACH(load, LOADS) {
                    const int item = (step * LOADS + load) * ALONG + along;
                    add_products(PASS items, load, first / ITEM + item, item, acc);
                }
            }
            EACH(i, OWN_SUMS) acc[i] = shuffled_sum(PASS acc[i], SHUFFLED);
            if (along % SHUFFLED == 0) EACH(n, OWN) {
                const int at = SUM_AT((batch * SETS + set) * OWN + n) + along / SHUFFLED;
                sums[at] = first == 0 ? acc[n] : sums[at] + acc[n];
            }
        }
        BARRIER();
    }

    if (LOCAL_ID >= COLUMNS / 4) return;
    const int at = SUM_AT(own_column), apart = SUM_AT(1);
    float4 y = make4(total(PASS at), total(PASS at + apart), total(PASS at + 2 * apart), total(PASS at + 3 * apart));
    if (NORMS_ROWS) {
        float sum = 0.0f;
        for (int i = 0; i < SQUARES; i++) sum += row_squares[i];
        y = normed(PASS y, sum, x_start(PASS t, 0));
    }
    finish_in_tile(PASS t, 0, own_column, y, added);
}
