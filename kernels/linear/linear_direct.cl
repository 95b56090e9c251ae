// `linear` (linear.h) on matrix units that keep a tile as NVIDIA's mma.sync does. Weights are decoded
// straight into the registers of the A operand, and only x goes through shared memory.
//
// A row of that operand is spread over four lanes. Each lane takes whole items, so the depth is taken in
// another order, in which linear_prepare has written x. A round is the 64 floats or 128 quantised weights
// of a row that the lanes hold at once. Shared memory holds a phase of it, PHASE deep, and the next.
//
// A subgroup owns OWN_ROWS tiles of x's rows and OWN_COLUMNS of weights, and takes every DEEP-th round.
// A lane has LINES adjacent rows of weights, so that it ends with adjacent results.

#include "halves.h"
#include "lane_tiles.h"
#include "strips.h"

#define ROUND (QUANTISED ? 128 : 64)
#define PHASES CEIL_DIV(ROUND, PHASE)
#define STEPS CEIL_DIV(PHASE, 16)
#define LOADS (QUANTISED ? 1 : 2)  // items of each row of weights in a round
#define LINES (2 * OWN_COLUMNS)
#define ACROSS CEIL_DIV(COLUMNS, OWN_COLUMNS * TILE)  // subgroups side by side
#define DOWN CEIL_DIV(ROWS, OWN_ROWS * TILE)
#define QUADS (2 * STEPS * DEEP)
#define PITCH (QUADS + 1)
#define X_LOADS CEIL_DIV(ROWS * QUADS, GROUP)
#define ZEROS (p.x_stride - 16)  // where a row of x has eight

// Runs the statement that follows for this invocation's quads of x, `ahead` phases after the round at k starts.
#define EACH_OF_X(k, ahead)                                                                                \
    EACH(i, X_LOADS) {                                                                                     \
        const int item = i * GROUP + LOCAL_ID, quad = item % QUADS;                                        \
        const int own = (k) + ((ahead) / PHASES * DEEP + quad / (2 * STEPS)) * ROUND;                      \
        const int at = starts[i] + (own < end ? own + PHASE * ((ahead) % PHASES) + quad % (2 * STEPS) * 8 : ZEROS); \
        const int place = ROWS * PITCH - current + item / QUADS * PITCH + quad;                            \
        if ((ROWS * QUADS % GROUP == 0 || item < ROWS * QUADS) && (!SKIPS_ROWS || starts[i] >= 0))

// The next weights are loaded a round ahead. On Vulkan a barrier waits for every load, so they follow one.
// OpenCL's compiler moves a load down to its use unless a barrier is in the way, so there they precede one.
#ifdef GLSL
#define SKIPS_ROWS false
#define LOADS_EARLY false
#define FETCH_X(k, ahead) EACH_OF_X(k, ahead) values[i] = LDW4(x, at); }
#define LAND_X() EACH_OF_X(0, 0) stage[place] = values[i]; }
#else
// cp.async passes the nearest cache, so copies of the first row for those that do not exist would queue for it.
#define SKIPS_ROWS (DOWN == 1)
#define LOADS_EARLY true
#define FETCH_X(k, ahead)                                                                                  \
    EACH_OF_X(k, ahead) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(SHARED_ADDRESS(stage, place)), "l"(ADDRESS(x, at)) : "memory"); }
#define LAND_X() asm volatile("cp.async.wait_all;" ::: "memory");
#endif

#define INDEX(k) (((k) + slice * ROUND) / ITEM + LANE_ID % 4)
#define LOAD_WEIGHTS(k) EACH(i, LINES) EACH(load, LOADS) next[i * LOADS + load] = load_item(PASS rows[i], INDEX(k) + 4 * load);
#define TAKE_WEIGHTS(k) { EACH(i, LINES * LOADS) items[i] = next[i]; LOAD_WEIGHTS((k) + DEEP * ROUND) }

// A macro, since NVIDIA's Vulkan compiler does not unroll a loop over something this long.
#define TAKE_PHASE(k, phase)                                                                               \
    {                                                                                                      \
        FETCH_X(k, (phase) + 1)                                                                            \
        if ((phase) == 0 && !LOADS_EARLY) TAKE_WEIGHTS(k)                                                  \
        EACH(step, STEPS) {                                                                                \
            const int load = QUANTISED ? 0 : step / 2, q = QUANTISED ? STEPS * (phase) + step : step % 2;  \
            if (q == 0 || (q == 4 && SCALED_IN_HALVES)) EACH(i, LINES) scalings[i] = half_scaling(items[i * LOADS], INDEX(k), q / 4, factors[i]); \
            MatrixA a[OWN_COLUMNS];                                                                        \
            EACH(n, OWN_COLUMNS) {                                                                         \
                const uint2 top = item_halves(PASS items[2 * n * LOADS + load], q, scalings[2 * n], factors[2 * n]); \
                const uint2 bottom = item_halves(PASS items[(2 * n + 1) * LOADS + load], q, scalings[2 * n + 1], factors[2 * n + 1]); \
                a[n] = matrix_of_words(make_uint4(top.x, bottom.x, top.y, bottom.y));                      \
            }                                                                                              \
            EACH(m, OWN_ROWS) {                                                                            \
                MatrixB b;                                                                                 \
                LOAD_B_T(b, stage, current + (down * OWN_ROWS + m) * TILE * PITCH + 2 * (STEPS * slice + step), PITCH); \
                EACH(n, OWN_COLUMNS) acc[m * OWN_COLUMNS + n] = matrix_mad(a[n], b, acc[m * OWN_COLUMNS + n]); \
            }                                                                                              \
        }                                                                                                  \
        if ((phase) == PHASES - 1 && LOADS_EARLY) TAKE_WEIGHTS((k) + DEEP * ROUND)                         \
        LAND_X()                                                                                           \
        BARRIER();                                                                                         \
        current = ROWS * PITCH - current;                                                                  \
    }

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (t.first_weight < 0) return;
    const int first_column = SUBGROUP_ID % ACROSS * OWN_COLUMNS * TILE + LANE_ID / 4 * LINES, down = SUBGROUP_ID / ACROSS % DOWN;
    const int slice = SUBGROUP_ID / (ACROSS * DOWN), first = t.split * p.stretch, end = min(p.depth, first + p.stretch);
    MatrixC acc[OWN_ROWS * OWN_COLUMNS];
    uint4 values[X_LOADS];
    Item items[LINES * LOADS], next[LINES * LOADS];
    int starts[X_LOADS], rows[LINES];
    float factors[LINES];
    EACH(i, OWN_ROWS * OWN_COLUMNS) acc[i] = matrix_fill(0.0f);
    EACH(i, X_LOADS) {
        const int m = min((i * GROUP + LOCAL_ID) / QUADS, ROWS - 1);
        starts[i] = SKIPS_ROWS && result_row(PASS t, m) < 0 ? -1 : x_start(PASS t, m);
    }
    EACH(i, LINES) rows[i] = weight_row(PASS t, first_column + i);

    int current = ROWS * PITCH;  // the buffer that is being read; x goes to the other
    FETCH_X(first, 0)
    LOAD_WEIGHTS(first)
    share_codebook(PASS_ONLY);
    EACH(i, LINES) factors[i] = weight_factor(PASS rows[i]);
    if (LOADS_EARLY) TAKE_WEIGHTS(first)
    LAND_X()
    BARRIER();
    current = 0;
    NO_UNROLL for (int k = first; k < end; k += DEEP * ROUND) {
        uint2 scalings[LINES];
        TAKE_PHASE(k, 0)
        if (PHASES > 1) TAKE_PHASE(k, 1)
    }

#define SUM(m, j, line) ELEMENT(acc[(m) * OWN_COLUMNS + (line) / 2], ELEMENT_AT(j, (line) % 2))
    share_units(PASS t);
    if (DEEP > 1 || LINES != 4) {
        NO_UNROLL for (int strip = 0; strip < OWN_ROWS; strip++) {
            EACH(m, OWN_ROWS) if (m == strip) EACH(i, LINES) EACH(j, 4)
                STRIP_WORD(slice, down * TILE + matrix_column(ELEMENT_AT(j, 0)), first_column + i) = as_uint(SUM(m, j, i));
            finish_strip(PASS t, strip);
        }
        return;
    }

    float4 added[4];
#define ROW_AT(m, j) ((down * OWN_ROWS + (m)) * TILE + matrix_column(ELEMENT_AT(j, 0)))
    EACH(j, 4) added[j] = early_in_tile(PASS t, ROW_AT(0, j), first_column);
    BARRIER();
    const float4 units = as_float4(stage[(ROWS + first_column) / 4]);
    NO_UNROLL for (int strip = 0; strip < OWN_ROWS; strip++) {
        float4 y[4], own[4];
        EACH(m, OWN_ROWS) if (m == 0 || m == strip) EACH(j, 4) y[j] = make4(SUM(m, j, 0), SUM(m, j, 1), SUM(m, j, 2 % LINES), SUM(m, j, 3 % LINES));
        EACH(j, 4) {
            own[j] = added[j];
            if (strip + 1 < OWN_ROWS) added[j] = early_in_tile(PASS t, ROW_AT(strip + 1, j), first_column);
        }
        EACH(j, 4) finish_in_tile(PASS t, ROW_AT(strip, j), first_column, y[j] * units * as_float(QUAD_WORD(stage, 0, ROW_AT(strip, j))), own[j]);
    }
}
