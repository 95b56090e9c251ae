// What the parts of delta_scan_matrix.cl share: which subgroup owns what, and the shared arrays.
//
//   rows           [k or q, CHUNK, KEY_PITCH]; with BY_ROW the blocks of `faded`, given as `prepared`
//   matrices       [TILE j, MATRIX_PITCH], with the tiles side by side
//   token_weights  the unit's `weights`, but for the outer ones
//   exchange       [quad, computer]: its share of r
//   staged         [PARTS, CHUNK, STAGED_PITCH]: the computers' shares of the output. The term of r that comes from v
//                  is in a plane behind those, or with one part in the output's place.

#include "../include/items.h"
#include "../include/matrix_operand.h"
#include "../include/matrix_scaling.h"
#include "solved.h"

#define COMPUTERS (PARTS * COLUMNS / TILE * SUBGROUP)  // invocations
#define PART (SUBGROUP_ID & (PARTS - 1))
#define OWN_COLUMN ((SUBGROUP_ID >> (PARTS - 1)) * TILE)  // a computer's first in the group

#define KEY_QUADS (KP / 8)
#define KEY_PITCH (KEY_QUADS + 1)
#define MATRIX_PITCH (SOLVED_TILES * TILE_QUADS | 1)
#define QUADS (COLUMNS / 4)
#define STAGED_PITCH (QUADS + 1)
#define FIRST_VALUE (PARTS > 1 ? PARTS * CHUNK : 0)  // the row of `staged`

// A lane's share of [TILE columns, CHUNK tokens], and its element e of tile i.
#define TILES (CHUNK / TILE)
CONSTANT(OF_CHUNK, TILES * ELEMENTS)
CONSTANT(TOKEN_TILES, TILES)
#define AT(x, i) x[(i) * ELEMENTS + e]
#define EACH_OF_CHUNK EACH(i, TILES) EACH_ELEMENT
#define ELEMENT_TOKEN(i) ((i) * TILE + ELEMENT_COLUMN(e))
#define TOKEN (LANE_COLUMN + ELEMENT_TOKEN(i))

// Element e of tile i in `staged`, where tiles count from row `first`.
#define STAGED(first, i)                                                                    \
    PLACED_FLOAT(staged, ((first) + LANE_COLUMN) * STAGED_PITCH + OWN_COLUMN / 4, LANE_ROW, \
                 4 * ELEMENT_TOKEN(i) * STAGED_PITCH + ELEMENT_ROW(e))

// The weights of that element's token.
#define DECAY_UNTIL PLACED_FLOAT(token_weights, LANE_COLUMN, 0, 4 * ELEMENT_TOKEN(i))
#define READ_WEIGHT PLACED_FLOAT(token_weights, LANE_COLUMN, 0, 4 * ELEMENT_TOKEN(i) + 1)
#define REACH PLACED_FLOAT(token_weights, LANE_COLUMN, 0, 4 * ELEMENT_TOKEN(i) + 2)
#define DECAY_SINCE PLACED_FLOAT(token_weights, LANE_COLUMN, 0, 4 * ELEMENT_TOKEN(i) + 3)

// Without DELTA, `high` is rounded and `low` is of no use.
#define SPLIT(element, high, low)                                     \
    {                                                                 \
        ROUND(DELTA != 0 ? leading_bits(element) : (element), high)   \
        if (DELTA != 0) ROUND((element) - leading_bits(element), low) \
    }

// sum + (high + low) b
INLINE MatrixC split_mad(MatrixA high, MatrixA low, MatrixB b, MatrixC sum) {
    sum = matrix_mad(high, b, sum);
    if (DELTA != 0) sum = matrix_mad(low, b, sum);
    return sum;
}
