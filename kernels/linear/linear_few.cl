// `linear` (linear.h) for up to 8 rows of x (operand.h). Each weight goes straight into registers, and is
// decoded once for all the rows.
//
// A work-group is DEEP teams of 32 invocations, which share its columns and take turns along the depth, a
// round of 128 elements each. A team stages its round of x in its own area of shared memory, so where it lies
// within a subgroup it waits for no other until the end, when the teams' sums are added up.
//
// Four lanes share a column's round, 32 weights each. A lane multiplies a set of OWN columns at once. A batch is
// one, two or three SETS, and the team takes its COLUMNS in BATCHES. The next batch's weights are always on
// their way. few_products.h or few_tiles.h has the arithmetic.

#include "linear.h"
#include "operand.h"
#include "shuffled.h"

#define ROUND 128
#define DEEP (GROUP / 32)
#define TEAM (LOCAL_ID / 32)
#define LANE (LOCAL_ID % 32)
#define AREA (TEAM * AREA_QUADS)
#define BATCHES max(1, COLUMNS / (8 * SETS * OWN))
#define COLUMN_OF(n) (8 * (n) + LANE / 4)      // the lane's n-th
#define LOADS (32 / ITEM)                      // items of a column that a lane has in a round
#define ITEM_OF(load) (4 * (load) + LANE % 4)  // within the round
#define NORMS_ROWS (HAS(norm_weight) && HEADS == 1)
CONSTANT(OWN_LOADS, OWN * LOADS)

// Half a team stages a row, 8 elements each, so a lane has a part in every second row.
#define TURNS CEIL_DIV(ROWS, 2)
#define ROW_OF(turn) (2 * (turn) + LANE / 16)
#define EIGHTH (LANE % 16)

// In the end a team's area has each sum as TERMS terms, and then each row's sum of squares as SQUARES.
#define SUMS_AT(m, term) (((m) * TERMS + (term)) * (COLUMNS / 4 + 1))
#define SQUARES_AT SUMS_AT(ROWS, 0)
#define SQUARES (16 / max(1, min(16, SUBGROUP)))

// Both define begin_team, stage_own, add_round and store_sum. A lane has sums of LANE_ROWS rows.
#ifdef HAS_MATRIX
#include "few_tiles.h"
#else
#include "few_products.h"
#endif
#define BATCH_SUMS (SETS * OWN_SUMS)

INLINE void wait_for_team(CONTEXT_ONLY) {
#ifdef SUBGROUP_BARRIER
    if (SUBGROUP >= 32) {
        SUBGROUP_BARRIER();
        return;
    }
#endif
    BARRIER();
}

// As `weighted`, of quads that have been loaded.
INLINE float4 weighted_by(float4 plain, float4 norm, float4 z) {
    if (HAS(norm_weight)) plain *= norm;
    return HAS(gate) ? plain * activated_gate(z) : plain;
}

// The factors of a norm over heads, each of which lies in HEAD / 8 lanes of one subgroup.
INLINE float2 factors_of_head(CONTEXT float4 first, float4 second) {
    if (HEADS == 1) return make2(1.0f, 1.0f);
    const float2 own = rms_squares(first) + rms_squares(second);
    return rms_factors(shuffled_sum(PASS own.x, HEAD / 8), shuffled_sum(PASS own.y, HEAD / 8), HEAD, p.eps);
}

// The sums of four columns of row m, over the teams.
INLINE float4 total(CONTEXT Tile t, int m, int quad) {
    float4 y = splat4(0.0f);
    EACH(team, DEEP) EACH(term, TERMS) y += as_float4(stage[team * AREA_QUADS + SUMS_AT(m, term) + quad]);
    if (!NORMS_ROWS) return y;
    float squares = 0.0f;
    EACH(team, DEEP) for (int i = 0; i < SQUARES; i++)
        squares += as_float(QUAD_WORD(stage, team * AREA_QUADS + SQUARES_AT, m * SQUARES + i));
    return normed(PASS y, squares, x_start(PASS t, m));
}

#define LOAD_SET(k, batch, set)                                                                      \
    EACH(n, OWN) EACH(load, LOADS) next[(set) * OWN_LOADS + load * OWN + n] = load_item(             \
        PASS weight_row(PASS t, COLUMN_OF(((batch) * SETS + (set)) * OWN + n)), (k) / ITEM + ITEM_OF(load));

// With EARLY a set is loaded again before its products, which takes a copy of it. Otherwise it is loaded after them.
// It is a macro, since NVIDIA's Vulkan compiler does not unroll a loop over something this long.
#define TAKE_SET(set)                                                                                \
    {                                                                                                \
        Item items[OWN_LOADS];                                                                       \
        float acc[OWN_SUMS];                                                                         \
        EACH(i, OWN_LOADS) items[i] = next[(set) * OWN_LOADS + i];                                   \
        EACH(i, OWN_SUMS) acc[i] = sums[(set) * OWN_SUMS + i];                                       \
        if (EARLY != 0 && has_next) LOAD_SET(next_k, next_batch, set)                                \
        add_round(PASS items, (batch * SETS + (set)) * OWN, k, acc);                                 \
        if (EARLY == 0 && has_next) LOAD_SET(next_k, next_batch, set)                                \
        EACH(i, OWN_SUMS) done[(set) * OWN_SUMS + i] = acc[i];                                       \
    }

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (HAS(routes) && t.first_weight < 0) return;
    float squares[TURNS];
    float sums[COLUMNS / 8 * LANE_ROWS];  // they rotate, so that those of the batch in hand come first
    Item next[SETS * OWN_LOADS];
    EACH(set, SETS) LOAD_SET(TEAM * ROUND, 0, set)
    share_codebook(PASS_ONLY);
    if (SHARED_WORDS != 0) BARRIER();
    begin_team(PASS t);
    EACH(turn, TURNS) squares[turn] = 0.0f;
    EACH(i, BATCHES * BATCH_SUMS) sums[i] = 0.0f;

    // All teams take as many rounds. Past the depth x is zero.
    NO_UNROLL for (int first = 0; first < p.depth; first += DEEP * ROUND) {
        const int k = first + TEAM * ROUND, own = k + 8 * EIGHTH;
        float4 plain[2 * TURNS], gates[2 * TURNS], norm[2];
        EACH(i, 2) norm[i] = splat4(0.0f);
        EACH(i, 2 * TURNS) plain[i] = gates[i] = splat4(0.0f);
        if (own < p.depth) EACH(i, 2) {
            const int left = ALIGNED != 0 ? 4 : p.depth - own - 4 * i;
            if (HAS(norm_weight)) norm[i] = LD_QUAD(norm_weight, (HEADS > 1 ? own % HEAD : own) + 4 * i, left);
            EACH(turn, TURNS) {
                const int at = x_start(PASS t, min(ROW_OF(turn), ROWS - 1)) + source_of(own) + 4 * i;
                plain[2 * turn + i] = LD_QUAD(x, at, left);
                if (HAS(gate)) gates[2 * turn + i] = LD_QUAD(gate, at, left);
            }
        }
        EACH(turn, TURNS) {
            const float4 left = plain[2 * turn], right = plain[2 * turn + 1];
            const float2 factors = factors_of_head(PASS left, right);
            squares[turn] += dot(left, left) + dot(right, right);
            stage_own(PASS ROW_OF(turn), weighted_by(left, norm[0], gates[2 * turn]) * factors.x * factors.y,
                      weighted_by(right, norm[1], gates[2 * turn + 1]) * factors.x * factors.y);
        }
        if (SETS > 1) wait_for_team(PASS_ONLY);
        NO_UNROLL for (int batch = 0; batch < BATCHES; batch++) {
            // Once would do, but without matrix units a compiler would then keep the round of x in registers.
            if (SETS == 1) wait_for_team(PASS_ONLY);
            const bool ends_round = batch == BATCHES - 1, has_next = !ends_round || first + DEEP * ROUND < p.depth;
            const int next_k = ends_round ? k + DEEP * ROUND : k, next_batch = ends_round ? 0 : batch + 1;
            float done[BATCH_SUMS];
            TAKE_SET(0)
            if (SETS > 1) TAKE_SET(1 % SETS)
            if (SETS > 2) TAKE_SET(2 % SETS)
            EACH(i, (BATCHES - 1) * BATCH_SUMS) sums[i] = sums[BATCH_SUMS + i];
            EACH(i, BATCH_SUMS) sums[(BATCHES - 1) * BATCH_SUMS + i] = done[i];
        }
        wait_for_team(PASS_ONLY);
    }

    const int quads = max(1, COLUMNS / 4);
    float4 added = early_in_tile(PASS t, min(LOCAL_ID / quads, ROWS - 1), LOCAL_ID % quads * 4);
    EACH(n, COLUMNS / 8) EACH(j, LANE_ROWS) store_sum(PASS j, COLUMN_OF(n), sums[n * LANE_ROWS + j]);
    if (NORMS_ROWS) EACH(turn, TURNS) {
        const int lanes = 16 / SQUARES;
        const float sum = shuffled_sum(PASS squares[turn], lanes);
        if (LANE % lanes == 0) QUAD_WORD(stage, AREA + SQUARES_AT, ROW_OF(turn) * SQUARES + EIGHTH / lanes) = as_uint(sum);
    }
    BARRIER();
    NO_UNROLL for (int i = LOCAL_ID; i < ROWS * quads; i += GROUP) {
        if (i >= GROUP) added = early_in_tile(PASS t, i / quads, i % quads * 4);
        finish_in_tile(PASS t, i / quads, i % quads * 4, total(PASS t, i / quads, i % quads), added);
    }
}
