// `linear` (linear.h) for a few rows and quantised weights on a CPU, in float32. A work-item owns a tile, and reads
// its weights in the order in which they lie in memory. Vectors run along the depth, of which x is staged a PANEL at a time.
//
// Weights go in runs of 16 items, whose scales fill a vector. A vector of codes is one side (16
// weights) of four items: lane 4 i + j has the four bytes of item i's quad j. x is staged in that order too.
// What is left of a row goes item by item, and so does all of it in the smallest formats.

#include "cpu_few.h"
#include "cpu_weights.h"

#define PANEL (ROWS == 1 ? 4096 : 1024)
#define RUN 512

#define WORDS16(at) as_uint16(READ16((__global const float*)(at)))

// One side of four items in a plane of `bits` bits, as the low bits of each byte.
INLINE uint16 side_of_plane(__global const uchar* at, int bits, int side) {
    if (bits == 4) return WORDS16(at) >> (4 * side) & 0x0f0f0f0fu;
    if (bits == 8) {
        const uint16 a = WORDS16(at), b = WORDS16(at + 64);
        return side == 0 ? (uint16)(a.s0123, a.s89ab, b.s0123, b.s89ab) : (uint16)(a.s4567, a.scdef, b.s4567, b.scdef);
    }
    if (bits == 2) {
        const uint16 shifts = (uint16)(0, 0, 2, 2, 0, 0, 2, 2, 0, 0, 2, 2, 0, 0, 2, 2) + 4 * side;
        return vload8(0, (__global const uint*)at).s0101232345456767 >> shifts & 0x03030303u;
    }
    const uint16 shifts = (uint16)(0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3) + 4 * side;
    return vload4(0, (__global const uint*)at).s0000111122223333 >> shifts & 0x01010101u;
}

// The middle bytes are not shifted down; their x is made smaller instead.
#define BYTE_FACTOR(b) (TABLE != 0 || (b) % 3 == 0 ? 1.0f : (b) == 1 ? 0x1p-8f : 0x1p-16f)
INLINE float16 byte_of(uint16 words, int b) {
    if (TABLE != 0) return CONVERT16(float, levels16(as_int16(words >> (8 * b) & 15u)));
    return CONVERT16(float, as_int16(b == 3 ? words >> 24 : words & 255u << (8 * b)));
}

// The scales and offsets of both sides of a run that starts with item `first` of the row at `start`.
INLINE void run_scalings(CONTEXT int start, int first, float16* scales, float16* offsets) {
    const int items = p.depth / 32, at = start + items * (LOW + HIGH);
    __global const half* halves = (__global const half*)ADDRESS(weight, at);
    if (SCALES == HALF_SCALE) {
        scales[0] = scales[1] = READ_HALF16(halves + first);
        return;
    }
    if (SCALES == HALF_SCALE_AND_OFFSET) {
        const float16 a = READ_HALF16(halves + 2 * first), b = READ_HALF16(halves + 2 * first + 16);
        scales[0] = scales[1] = (float16)(a.even, b.even);
        offsets[0] = offsets[1] = (float16)(a.odd, b.odd);
        return;
    }
    // The last four of these are the run's. PoCL would convert fewer than eight one by one.
    const float8 outer = vload_half8(0, halves + items + first / 4 - 4);
    const float16 scale = outer.s4444444466666666, minimum = -outer.s5555555577777777;
    const int16 own = CONVERT16(int, vload16(0, (__global const short*)halves + first));
    EACH(side, 2) {
        const int16 bits = SCALED_IN_HALVES && side == 1 ? own >> 8 : own << 24 >> 24;
        scales[side] = scale * CONVERT16(float, SCALES == TWO_NIBBLE_PAIRS ? bits & 15 : bits);
        offsets[side] = minimum * CONVERT16(float, SCALES == TWO_NIBBLE_PAIRS ? bits >> 4 & 15 : own >> 8 & 255);
    }
}

INLINE float16 spread(float16 by_item, int four) {
    return four == 0 ? by_item.s0000111122223333 : four == 1 ? by_item.s4444555566667777
         : four == 2 ? by_item.s88889999aaaabbbb : by_item.sccccddddeeeeffff;
}

// `staged` has the run's x, and `sums` the sums of its quads.
INLINE void add_run(CONTEXT int row, int first, const float16 (*staged)[ROWS], const float16 (*sums)[ROWS], float16 (*acc)[2]) {
    const int start = row * p.weight_stride;
    float16 scales[2], offsets[2];
    run_scalings(PASS start, first, scales, offsets);
    EACH(four, 4) {
        const int item = first + 4 * four;
        float16 products[ROWS];
        EACH(side, 2) {
            uint16 words = side_of_plane(ADDRESS(weight, start + LOW * item), LOW, side);
            if (HIGH != 0) words |= side_of_plane(ADDRESS(weight, start + p.depth / 32 * LOW + HIGH * item), HIGH, side) << LOW;
            EACH(b, 4) EACH(m, ROWS) {
                const float16 product = byte_of(words, b), value = staged[8 * four + 4 * side + b][m];
                if (b > 0 || (side == 1 && !SCALED_IN_HALVES)) products[m] += product * value;
                else if (ZERO != 0) products[m] = product * value + sums[2 * four + side][m];
                else products[m] = product * value;
            }
            if (side == 1 || SCALED_IN_HALVES) EACH(m, ROWS) {
                acc[m][four & 1] += spread(scales[side], four) * products[m];
                if (HAS_OFFSETS) acc[m][four & 1] += spread(offsets[side], four) * sums[2 * four + side * SCALED_IN_HALVES][m];
            }
        }
    }
}

// Puts the x of four items in the order of their codes. Sides with one scale have one sum, which is the first.
INLINE void reorder(float16 (*staged)[ROWS], float16 (*sums)[ROWS], int m) {
    float16 given[8];
    EACH(i, 8) given[i] = staged[i][m];
    EACH(side, 2) {
        const float16 a = given[side], b = given[2 + side], c = given[4 + side], d = given[6 + side];
        const float16 bytes[4] = {(float16)(a.s048c, b.s048c, c.s048c, d.s048c), (float16)(a.s159d, b.s159d, c.s159d, d.s159d),
                                  (float16)(a.s26ae, b.s26ae, c.s26ae, d.s26ae), (float16)(a.s37bf, b.s37bf, c.s37bf, d.s37bf)};
        EACH(i, 4) staged[4 * side + i][m] = bytes[i] * BYTE_FACTOR(i);
        sums[side][m] = ((bytes[0] + bytes[1]) + (bytes[2] + bytes[3])) * (ZERO != 0 ? -to_float(ZERO) : 1.0f);
    }
    if (!SCALED_IN_HALVES) sums[0][m] += sums[1][m];
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (t.first_weight < 0) return;
    const int columns = min(COLUMNS, p.columns - t.first_column);
    float16 staged[PANEL / 16][ROWS], sums[PANEL / 64][ROWS], squares[ROWS];
    float16 y[ROWS][COLUMNS / 16];
    clear_rows(y, squares);
    NO_UNROLL for (int first = 0; first < p.depth; first += PANEL) {
        const int depth = min(PANEL, p.depth - first), in_runs = TABLE > IQ4 ? 0 : depth / RUN * RUN;
        NO_UNROLL for (int m = 0; m < ROWS; m++) {
            const int start = x_start(PASS t, m);
            NO_UNROLL for (int k = 0; k < depth; k += 16) staged[k / 16][m] = weighted16(PASS start, first + k, 16, squares + m);
            NO_UNROLL for (int k = 0; k < in_runs; k += 128) reorder(staged + k / 16, sums + k / 64, m);
        }
        NO_UNROLL for (int n = 0; n < columns; n++) {
            const int row = t.first_weight + t.first_column + n;
            __global const uchar* ahead = ADDRESS(weight, row * p.weight_stride) + AHEAD;
            float16 acc[ROWS][2], weights[2];
            EACH(m, ROWS) acc[m][0] = acc[m][1] = 0.0f;
            NO_UNROLL for (int k = 0; k < in_runs; k += RUN) {
                EACH(line, LOW + HIGH + 1) PREFETCH(ahead + 64 * ((first + k) / RUN * (LOW + HIGH + 1) + line));
                add_run(PASS row, (first + k) / 32, staged + k / 16, sums + k / 64, acc);
            }
            NO_UNROLL for (int k = in_runs; k < depth; k += 32) {
                PREFETCH(ahead + (first + k) / 32 * 4 * (LOW + HIGH + 1));
                decode32(PASS row, (first + k) / 32, weights);
                EACH(m, ROWS) EACH(side, 2) acc[m][side] += weights[side] * staged[k / 16 + side][m];
            }
            EACH(m, ROWS) ((float*)y[m])[n] += sum16(acc[m][0] + acc[m][1]);
        }
    }
    NO_UNROLL for (int m = 0; m < ROWS; m++) finish_row(PASS t, m, y[m], sum16(squares[m]));
}
