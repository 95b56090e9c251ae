// The arithmetic of linear_few.cl on matrix units. A set is two columns of each lane, which are decoded into
// the A operand as in linear_direct.cl.
//
// A round is 8 steps, in each of which a lane gives one quad of each column. The team's area has the round of x
// in that order, as 16 lines of float16: the rows' even steps, and then their odd steps. So one B operand serves
// two steps, and half of each product is kept. A row's unit for this round follows its first line, and the
// columns' units (units.h) follow the last.

#include "../include/scaling.h"
#include "halves.h"
#include "lane_tiles.h"
#include "units.h"

#define PITCH 9
#define LINE_AT(line) (AREA + (line) * PITCH)
#define X_UNIT(m) QUAD_WORD(stage, LINE_AT(m) + 8, 0)
#define COLUMN_UNIT(column) QUAD_WORD(stage, LINE_AT(16), column)
#define LANE_ROWS 2
#define OWN_ROW(j) (LANE % 4 * 2 + (j))
#define TERMS 1
CONSTANT(OWN_SUMS, OWN * LANE_ROWS)

// Where every 256 weights have a scale, a round takes its unit from that, and decoding is shorter. The
// bits of a code are then read as a subnormal float16, code * 2^-24, and one multiply-add makes the weight.
// The unit lets the scales of items reach the top of float16's range, so that all but tiny weights are normal numbers.
#define SUBNORMAL (1.0f / 16777216.0f)
#define BLOCK_SCALE (SCALES == TWO_NIBBLE_PAIRS ? 4096.0f : SCALES == TWO_BYTE_SCALES ? 256.0f : 1024.0f)
#define HAS_NIBBLES (LOW == 4 && HIGH == 0 && TABLE == 0)  // the upper ones stay in place, 16 times too large

INLINE void begin_team(CONTEXT Tile t) {
    if (IN_BLOCKS) return;
    EACH(i, CEIL_DIV(COLUMNS, 32)) COLUMN_UNIT(32 * i + LANE) = as_uint(weight_unit(PASS weight_row(PASS t, 32 * i + LANE)));
}

INLINE void stage_own(CONTEXT int m, float4 first, float4 second) {
    float size = max4(fmax(fabs(first), fabs(second)));
    EACH(i, 4) size = fmax(size, shuffle_xor(size, 1 << i));
    const float2 scaling = power_scaling(size, 13);
    const int item = 8 * EIGHTH / ITEM, even_step = item / 4 * ITEM_QUADS + 2 * EIGHTH % ITEM_QUADS;
    EACH(odd, 2) {
        const float4 values = (odd == 0 ? first : second) * scaling.x, paired = QUANTISED ? values.xzyw : values;
        const int at = LINE_AT(m + 8 * odd) + even_step;
        QUAD_WORD(stage, at, item % 4) = operand_halves(paired.x, paired.y);
        QUAD_WORD(stage, at + 1, item % 4) = operand_halves(paired.z, paired.w);
    }
    if (EIGHTH == 0) X_UNIT(m) = as_uint(scaling.y);
}

// A column's unit in this round, and its inverse.
INLINE float2 unit_of(CONTEXT Item item, int column) {
    if (!IN_BLOCKS) {
        const float unit = as_float(COLUMN_UNIT(column));
        return make2(unit, inverse_of_unit(unit));
    }
    const float2 sizes = fabs(unpack_halves(item.block));
    const float size = fmax(HAS_CODEBOOK ? sizes.x : fmax(sizes.x, sizes.y), SUBNORMAL), unit = size * (1.0f / (BLOCK_SCALE * SUBNORMAL));
    return make2(unit, fast_recip(unit));
}

// The scale and the offset of the first or the second 16 weights of an item, each twice in a word.
INLINE uint2 scaling_in_unit(Item item, int index, int side, float factor) {
    if (!IN_BLOCKS) return half_scaling(item, index, side, factor);
    const float2 scaling = item_scaling(item, index, side) * factor;
    const float scale = scaling.x / (HAS_NIBBLES && side == 1 ? 16.0f * SUBNORMAL : SUBNORMAL);
    const float offset = HAS_OFFSETS ? scaling.y : -to_float(ZERO) * scaling.x;
    return make_uint2(operand_halves(scale, scale), operand_halves(offset, offset));
}

// As item_halves.
INLINE uint2 halves_in_unit(CONTEXT Item item, int q, uint2 scaling, float factor) {
    if (!IN_BLOCKS) return item_halves(PASS item, q, scaling, factor);
    const uint bytes = HAS_NIBBLES && q >= 4 ? word_of(item.first, q % 4) & 0xf0f0f0f0u : item_bytes(PASS item, q);
    return make_uint2(fma_halves(bytes & 0x00ff00ffu, scaling.x, scaling.y), fma_halves(bytes >> 8 & 0x00ff00ffu, scaling.x, scaling.y));
}

// The A operand of a step.
INLINE MatrixA weights_of(CONTEXT Item items[OWN_LOADS], int step, uint2 scalings[2], float2 units[2]) {
    const int load = QUANTISED ? 0 : step / 2, q = QUANTISED ? step : step % 2;
    const uint2 top = halves_in_unit(PASS items[2 * load], q, scalings[0], units[0].y);
    const uint2 bottom = halves_in_unit(PASS items[2 * load + 1], q, scalings[1], units[1].y);
    return matrix_of_words(make_uint4(top.x, bottom.x, top.y, bottom.y));
}

// Adds the products of the round at k, for the lane's column `first` and the next.
INLINE void add_round(CONTEXT Item items[OWN_LOADS], int first, int k, INOUT float acc[OWN_SUMS]) {
    const int index = k / ITEM + ITEM_OF(0);
    MatrixC even = matrix_fill(0.0f), odd = matrix_fill(0.0f);
    MatrixB b;
    float2 units[2];
    uint2 scalings[2];
    EACH(n, 2) units[n] = unit_of(PASS items[n], COLUMN_OF(first + n));
    EACH(side, 2) {
        EACH(n, 2) scalings[n] = scaling_in_unit(items[n], index, side, units[n].y);
        EACH(pair, 2) {
            const int step = 4 * side + 2 * pair;
            LOAD_B_T(b, stage, AREA + step, PITCH);
            even = matrix_mad(weights_of(PASS items, step, scalings, units), b, even);
            odd = matrix_mad(weights_of(PASS items, step + 1, scalings, units), b, odd);
        }
    }
    EACH(n, 2) EACH(j, LANE_ROWS) {
        const float sum = ELEMENT(even, ELEMENT_AT(j, n)) + ELEMENT(odd, ELEMENT_AT(j + 2, n));
        acc[n * LANE_ROWS + j] = fma(sum * units[n].x, as_float(X_UNIT(OWN_ROW(j))), acc[n * LANE_ROWS + j]);
    }
}

INLINE void store_sum(CONTEXT int j, int column, float sum) {
    if (OWN_ROW(j) < ROWS) QUAD_WORD(stage, AREA + SUMS_AT(OWN_ROW(j), 0), column) = as_uint(sum);
}
