// `linear` (linear.h) for a few rows and weights that are floats, on a CPU. A work-item owns a tile.
// Vectors run along the depth, of which x is staged a PANEL at a time.

#include "cpu_few.h"

#define PANEL (4096 / ROWS / 32 * 32)  // its x stays in the L1 cache
#define TOGETHER (ROWS <= 6 ? STREAMS : 1)  // columns whose sums fit the registers

// Adds the products of 16 weights from k on, of which `valid` exist. `staged` has their x for each row.
INLINE void add16(CONTEXT __global const uchar* const* rows, size_t k, int valid, const float16* staged, float8 (*sums)[TOGETHER]) {
    float16 weights[TOGETHER];
    EACH(j, TOGETHER) weights[j] = load16(rows[j] + k * TYPE_BYTES(weight_type), weight_type, 1, valid);
    EACH(m, ROWS) EACH(j, TOGETHER) sums[m][j] += weights[j].lo * staged[m].lo;
    EACH(m, ROWS) EACH(j, TOGETHER) sums[m][j] += weights[j].hi * staged[m].hi;
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (t.first_weight < 0) return;
    const int bytes = TYPE_BYTES(weight_type), lead = lead_of(min(PANEL, p.depth) * bytes);
    float16 staged[PANEL / 16][ROWS], y[ROWS][COLUMNS / 16], squares[ROWS];
    clear_rows(y, squares);
    NO_UNROLL for (int first = 0; first < p.depth; first += PANEL) {
        const int depth = min(PANEL, p.depth - first);
        NO_UNROLL for (int m = 0; m < ROWS; m++) {
            const int start = x_start(PASS t, m);
            NO_UNROLL for (int k = 0; k < ((depth + 31) & -32); k += 16)
                staged[k / 16][m] = weighted16(PASS start, first + k, WHOLE ? 16 : depth - k, squares + m);
        }
        NO_UNROLL for (int turn = 0; turn < COLUMNS; turn += TOGETHER) {
            __global const uchar *rows[TOGETHER], *ahead[TOGETHER];
            float8 sums[ROWS][TOGETHER];
            EACH(j, TOGETHER) {
                rows[j] = row_in_turn(PASS t, turn + j) + first * bytes;
                ahead[j] = row_in_turn(PASS t, turn + j + lead) + first * bytes;
                EACH(m, ROWS) sums[m][j] = 0.0f;
            }
            NO_UNROLL for (size_t k = 0; k < depth; k += 32) {
                EACH(j, TOGETHER) EACH(line, TYPE_BYTES(weight_type) / 2) PREFETCH(ahead[j] + k * bytes + 64 * line);
                EACH(side, 2) add16(PASS rows, k + 16 * side, WHOLE ? 16 : depth - (int)k - 16 * side, staged[k / 16 + side], sums);
            }
            EACH(j, TOGETHER) EACH(m, ROWS) ((float*)y[m])[column_in_turn(turn + j)] += sum8(sums[m][j]);
        }
    }
    NO_UNROLL for (int m = 0; m < ROWS; m++) finish_row(PASS t, m, y[m], sum16(squares[m]));
}
