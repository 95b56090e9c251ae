// `linear` (linear.h) for a few rows and quantised weights on a CPU, with products of 16-bit integers.
// A work-item owns a tile, and decodes each weight once for all its rows. p.depth is at least one run (cpu_runs.h).
//
// x is rounded a PANEL of runs at a time, with a scale for every 32 values. If a row is not whole runs, its last
// run starts early, and x is 0 for the items that the run before it had.

#include "cpu_few.h"
#include "cpu_runs.h"

#define PANEL (32 / ROWS)  // its x stays in the L1 cache
#define SIDES (SCALED_IN_HALVES ? 2 : 1)  // of an item that have scales of their own
#define ROUNDER 12582912.0f  // 1.5 * 2^23: the low bits of a sum with it are the nearest integer

// The x of a run.
typedef struct {
    uint8 pairs[8][2];  // of each quad: values 0 and 2, and values 1 and 3
    float8 scale;
    int8 start[SIDES];  // the products with -ZERO
    float8 sum[SIDES];
} Rounded;

// Rounds the x of the run from item `first` on, whose first `skipped` items count as 0. Returns its squares.
INLINE float16 round_run(CONTEXT int start, int first, int skipped, Rounded* out) {
    union {
        float16 sides[2 * RUN_ITEMS];
        uint4 quads[8 * RUN_ITEMS];
    } given;
    float16 squares = 0.0f;
    NO_UNROLL for (int i = 0; i < 2 * RUN_ITEMS; i++)
        given.sides[i] = i < 2 * skipped ? 0.0f : weighted16(PASS start, 32 * first + 16 * i, 16, &squares);
    // Magnitudes are compared by their bits, so that NaN is the largest. The least, 2^-110, has a finite reciprocal.
    uint8 values[8][4], largest = 17u << 23;
    NO_UNROLL for (int q = 0; q < 8; q++) {
        uint4 quads[RUN_ITEMS];
        EACH(i, RUN_ITEMS) quads[i] = given.quads[8 * i + q];
        words_by_item(quads, values[q]);
        EACH(j, 4) largest = max(largest, values[q][j] & 0x7fffffffu);
    }
    const float8 factor = 32767.0f / as_float8(largest);
    out->scale = as_float8(largest) * (1.0f / 32767.0f);
    NO_UNROLL for (int side = 0; side < SIDES; side++) {
        int8 sum = 0;
        NO_UNROLL for (int q = side * 8 / SIDES; q < (side + 1) * 8 / SIDES; q++) EACH(j, 2) {
            const uint8 low = as_uint8(as_float8(values[q][j]) * factor + ROUNDER);
            const uint8 high = as_uint8(as_float8(values[q][j + 2]) * factor + ROUNDER);
            out->pairs[q][j] = (low & 0xffffu) | high << 16;
            sum += dot_pairs(out->pairs[q][j], 0x00010001u);
        }
        out->start[side] = sum * -ZERO;
        out->sum[side] = convert_float8(sum) * out->scale;
    }
    return squares;
}

// `rounded` and `sums` have an element for each row.
INLINE void add_run(CONTEXT const Run* run, const Rounded* rounded, float8* sums) {
    EACH(side, SIDES) {
        int8 products[ROWS];
        EACH(m, ROWS) products[m] = ZERO != 0 ? rounded[m].start[side] : 0;
        EACH(i, 8 / SIDES) {
            const int q = 4 * side + i;
            const uint8 bytes = run_bytes(PASS run, q);
            const uint8 codes[2] = {bytes & 0x00ff00ffu, as_uint8(as_ushort16(bytes) >> (ushort)8)};
            EACH(j, 2) EACH(m, ROWS) {
                products[m] += dot_pairs(codes[j], rounded[m].pairs[q][j]);
                SETTLE(products[m]);
            }
        }
        EACH(m, ROWS) {
            sums[m] += convert_float8(products[m]) * rounded[m].scale * run->scales[side];
            if (HAS_OFFSETS) sums[m] += rounded[m].sum[side] * run->offsets[side];
        }
    }
}

INLINE int first_item(CONTEXT int run) { return min(run * RUN_ITEMS, p.depth / 32 - RUN_ITEMS); }

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (t.first_weight < 0) return;
    const int runs = (p.depth / 32 + RUN_ITEMS - 1) / RUN_ITEMS;
    const int lead = lead_of(min(runs, PANEL) * RUN_ITEMS * 4 * (LOW + HIGH));
    Rounded rounded[PANEL][ROWS];
    float16 y[ROWS][COLUMNS / 16], squares[ROWS];
    clear_rows(y, squares);
    NO_UNROLL for (int panel = 0; panel < runs; panel += PANEL) {
        const int count = min(PANEL, runs - panel);
        NO_UNROLL for (int m = 0; m < ROWS; m++) NO_UNROLL for (int r = 0; r < count; r++) {
            const int first = first_item(PASS panel + r);
            squares[m] += round_run(PASS x_start(PASS t, m), first, (panel + r) * RUN_ITEMS - first, &rounded[r][m]);
        }
        NO_UNROLL for (int turn = 0; turn < COLUMNS; turn++) {
            __global const uchar *row = row_in_turn(PASS t, turn), *ahead = row_in_turn(PASS t, turn + lead);
            float8 sums[ROWS];
            EACH(m, ROWS) sums[m] = 0.0f;
            NO_UNROLL for (int r = 0; r < count; r++) {
                const uint first = first_item(PASS panel + r);
                Run run;
                prefetch_run(ahead, p.depth / 32, first);
                load_run(row, p.depth / 32, first, &run);
                add_run(PASS &run, rounded[r], sums);
            }
            EACH(m, ROWS) ((float*)y[m])[column_in_turn(turn)] += sum8(sums[m]);
        }
    }
    NO_UNROLL for (int m = 0; m < ROWS; m++) finish_row(PASS t, m, y[m], sum16(squares[m]));
}
