// Carries S forward through a span's steps, and beside that dS in reverse. It writes `columns`, `states` and `powers`
// (matrix_chunks.h). A work-group owns COLUMNS columns of one head in one direction. Half of its subgroups compute,
// each with TILE columns, and the others move the data (scan_movers.h).
//
// Everything is transposed, so that each product's result is the next one's A operand:
//   S^T [TILE, K]  ->  x^T  ->  r^T [TILE, STEP]  ->  S^T
// Sums over tokens cancel when keys are alike, so their operands come as two float16 halves each.

#include "../include/matrix_operand.h"
#include "scan_movers.h"
#include "span_ends.h"

#define TILES (STEP / TILE)
#define KEY_TILES (K / TILE)
#define ROW_TILE(which, i, d) (((which) * STEP + (i) * TILE) * ROW_PITCH + (d) * TILE_QUADS)

// A lane's share of [TILE columns, STEP tokens] and of [TILE columns, K], and its element e of tile i.
CONSTANT(OF_STEP, TILES * ELEMENTS)
CONSTANT(OF_STATE, KEY_TILES * ELEMENTS)
#define AT(x, i) x[(i) * ELEMENTS + e]
#define EACH_OF_STEP EACH(i, TILES) EACH_ELEMENT
#define EACH_OF_STATE EACH(d, KEY_TILES) EACH_ELEMENT
#define WEIGHTS step_weights[LANE_COLUMN + (i * TILE + ELEMENT_COLUMN(e))]
#define VALUE PLACED_FLOAT(values, LANE_COLUMN * VALUE_PITCH + OWN_TILE * (TILE / 4), LANE_ROW, 4 * (i * TILE + ELEMENT_COLUMN(e)) * VALUE_PITCH + ELEMENT_ROW(e))

// Makes an operand of each half of the tile whose element e is `element`.
#define SPLIT(element, high, low) { ROUND(leading_bits(element), high) ROUND((element) - leading_bits(element), low) }

// A half of N or P, to take tile `from` of the tokens to tile `to`. The reverse direction takes the transpose.
#define LOAD_MATRIX(b, kind, is_low, from, to)                                                       \
    if (direction == FORWARD) {                                                                      \
        LOAD_B(b, step_matrices, MATRIX_TILE(kind, is_low, to, from) * TILE_QUADS, MATRIX_PITCH);    \
    } else {                                                                                         \
        LOAD_B_T(b, step_matrices, MATRIX_TILE(kind, is_low, from, to) * TILE_QUADS, MATRIX_PITCH);  \
    }

// Stores s, whose power is `power`, as a chunk's S or dS.
INLINE void keep_state(CONTEXT int unit, int direction, int column, float s[OF_STATE], float power) {
    const int first = STATE_AT(unit, direction, column) + (LANE_COLUMN / 8 * TILE + LANE_ROW) * 8 + LANE_COLUMN % 8;
    EACH_OF_STATE {
        const float right = PAIR_BIT < ELEMENTS ? s[d * ELEMENTS + (e | PAIR_BIT) % ELEMENTS] : shuffle_xor(AT(s, d), PAIR_BIT / ELEMENTS);
        const int at = ((d * TILE_QUADS + ELEMENT_COLUMN(e) / 8) * TILE + ELEMENT_ROW(e)) * 8 + ELEMENT_COLUMN(e) % 8;
        if (LEADS_PAIR(e)) STW_PAST(states, first, at / 2, operand_halves(AT(s, d), right));
    }
    if (LANE_ID == 0) ST(powers, POWERS_AT(unit, column) + STATE_POWER(direction), power);
}

// Starts y as P^T do. An operand holds all of do's bits.
INLINE void multiply_outputs(CONTEXT int direction, float outputs[OF_STEP], INOUT float y[OF_STEP]) {
    const float power = value_powers[OWN_TILE] * step_weights[STEP].z;
    MatrixA operands[TILES];
    EACH(i, TILES) ROUND(AT(outputs, i), operands[i])
    EACH(to, TILES) {
        MatrixC sum = matrix_fill(0.0f);
        EACH(from, TILES) if (from >= to) EACH(is_low, 2) {
            MatrixB b;
            LOAD_MATRIX(b, OF_P, is_low, from, to)
            sum = matrix_mad(operands[from], b, sum);
        }
        EACH_ELEMENT AT(y, to) = ELEMENT(sum, e) * power;
    }
}

// Adds the term of x or y in which k reads the state. Returns the largest size in s.
INLINE float read_state(CONTEXT float s[OF_STATE], float power, INOUT float x[OF_STEP]) {
    MatrixC sums[TILES];
    float4 sizes = splat4(1.0f / 16384.0f);  // not 0, which would let the power fall without bound
    EACH(i, TILES) sums[i] = matrix_fill(0.0f);
    EACH(d, KEY_TILES) {
        MatrixA a;
        ROUND(AT(s, d), a)
        EACH(i, TILES) {
            MatrixB b;
            LOAD_B_T(b, step_rows, ROW_TILE(KEYS, i, d), ROW_PITCH);
            sums[i] = matrix_mad(a, b, sums[i]);
        }
        EACH_ELEMENT sizes = with_size(sizes, AT(s, d));
    }
    EACH_OF_STEP AT(x, i) = fma(ELEMENT(sums[i], e), WEIGHTS.x * power, AT(x, i));
    return max4(sizes);
}

// Turns x into r, or y into dw.
INLINE void solve(CONTEXT int direction, INOUT float x[OF_STEP]) {
    float weighted[OF_STEP];
    float4 sizes = splat4(0.0f);
    EACH_OF_STEP {
        AT(weighted, i) = AT(x, i) * WEIGHTS.y;
        sizes = with_size(sizes, AT(weighted, i));
    }
    const float2 scaling = subgroup_scaling(max4(sizes), OPERAND_EXPONENT);
    const float power = scaling.y * step_weights[STEP].y;
    MatrixA high[TILES], low[TILES];
    EACH(i, TILES) SPLIT(AT(weighted, i) * scaling.x, high[i], low[i])
    EACH(to, TILES) {
        MatrixC sum = matrix_fill(0.0f);
        EACH(from, TILES) if (direction == FORWARD ? from <= to : from >= to) {
            MatrixB b;
            LOAD_MATRIX(b, OF_N, 1, from, to)
            sum = matrix_mad(high[from], b, sum);
            LOAD_MATRIX(b, OF_N, 0, from, to)
            sum = matrix_mad(high[from], b, matrix_mad(low[from], b, sum));
        }
        EACH_ELEMENT AT(x, to) = fma(ELEMENT(sum, e), power, AT(x, to));
    }
}

// Takes the state past the step, in which k writes r or dw, and q writes do. Returns its new power.
INLINE float write_state(CONTEXT int direction, INOUT float s[OF_STATE], float power, float size, float solved[OF_STEP], float outputs[OF_STEP]) {
    float by_key[OF_STEP], by_query[OF_STEP];
    float4 sizes = splat4(0.0f);
    if (direction == REVERSE) EACH_OF_STEP {
        AT(by_query, i) = AT(outputs, i) * (WEIGHTS.w * value_powers[OWN_TILE]);
        sizes = with_size(sizes, AT(by_query, i));
    }
    EACH_OF_STEP {
        AT(by_key, i) = AT(solved, i) * WEIGHTS.z;
        sizes = with_size(sizes, AT(by_key, i));
    }
    // Rows are below 8, so each of the new state's three terms stays below 2^14.
    const float kept = step_weights[STEP].x * power;
    const float2 scaling = subgroup_scaling(fmax(size * kept, max4(sizes) * to_float(8 * STEP)), 13);
    MatrixA high[TILES], low[TILES], rounded[TILES];
    EACH(i, TILES) {
        SPLIT(AT(by_key, i) * scaling.x, high[i], low[i])
        if (direction == REVERSE) ROUND(AT(by_query, i) * scaling.x, rounded[i])
    }
    EACH(d, KEY_TILES) {
        MatrixC sum = matrix_fill(0.0f);
        EACH(i, TILES) {
            MatrixB b;
            LOAD_B(b, step_rows, ROW_TILE(KEYS, i, d), ROW_PITCH);
            sum = matrix_mad(high[i], b, matrix_mad(low[i], b, sum));
            if (direction == REVERSE) {
                LOAD_B(b, step_rows, ROW_TILE(QUERIES, i, d), ROW_PITCH);
                sum = matrix_mad(rounded[i], b, sum);
            }
        }
        // Matrix units round their sums towards zero, so the state itself is added outside them.
        EACH_ELEMENT AT(s, d) = fma(AT(s, d), kept * scaling.x, ELEMENT(sum, e));
    }
    return scaling.y;
}

INLINE void scan(CONTEXT Span span, int direction, int head, int column) {
    const bool computes = SUBGROUP_ID < COLUMN_TILES, keeps = HAS(states) && IN_HEAD(column);
    const int steps = CEIL_DIV(span.count, CHUNK) * STEPS, key_head = head / p.sharing;
    const int first = (head * K + LANE_COLUMN) * V + min(column, V - TILE) + LANE_ROW;
#define INDEX(done) (direction == FORWARD ? (done) : steps - 1 - (done))
#define UNIT(done) ((span.chunk + (INDEX(done) >> 1)) * HEADS + head)
#define IN_STATE (first + ((d * TILE + ELEMENT_COLUMN(e)) * V + ELEMENT_ROW(e)))

    // The state is s times `power`. A span without tokens hands it on exactly.
    float s[OF_STATE], first_size = 0.0f;
    EACH_OF_STATE AT(s, d) = 0.0f;
    if (computes && starts_at_cut(span, direction)) {
        EACH_OF_STATE AT(s, d) = first_value(PASS span, direction, true, IN_STATE);
    } else if (computes) {
        EACH_OF_STATE AT(s, d) = first_value(PASS span, direction, false, IN_STATE);
    }
    EACH_OF_STATE first_size = fmax(first_size, fabs(AT(s, d)));
    const float2 first_scaling = subgroup_scaling(steps > 0 ? first_size : 8192.0f, 13);
    EACH_OF_STATE AT(s, d) *= first_scaling.x;
    float power = first_scaling.y;

    // Movers store a step's results during the next, and in the first round there is only moving.
    float4 results[RUN_QUADS];
    EACH(i, RUN_QUADS) results[i] = splat4(0.0f);
    NO_UNROLL for (int done = steps > 0 ? -1 : 0; done < steps; done++) {
        uint4 held[HELD];
        if (computes) {
            if (done >= 0) {
                if (keeps && (done & 1) == 0) keep_state(PASS UNIT(done), direction, column, s, power);
                float given[OF_STEP], solved[OF_STEP];
                EACH_OF_STEP AT(solved, i) = AT(given, i) = VALUE;
                if (direction == REVERSE) multiply_outputs(PASS direction, given, solved);
                const float size = read_state(PASS s, power, solved);
                solve(PASS direction, solved);
                power = write_state(PASS direction, s, power, size, solved, given);
                EACH_OF_STEP VALUE = AT(solved, i);
            }
            // What a role leaves unset would keep its registers all the way round the loop.
            EACH(n, HELD) held[n] = make_uint4(0u, 0u, 0u, 0u);
            EACH(i, RUN_QUADS) results[i] = splat4(0.0f);
        } else {
            const int next = min(done + 1, steps - 1);
            fetch(PASS span, direction, head, key_head, column, INDEX(next), held);
            if (keeps && done > 0) store_solved(PASS UNIT(done - 1), direction, INDEX(done - 1) & 1, column, results);
            unpack_values(PASS UNIT(next), direction, INDEX(next) & 1, column, held);
        }
        BARRIER();
        if (!computes) {
            EACH(i, RUN_QUADS) results[i] = VALUE_QUAD(i);
            share(PASS direction, held);
        }
        BARRIER();
    }
    if (!computes && keeps && steps > 0) store_solved(PASS UNIT(steps - 1), direction, INDEX(steps - 1) & 1, column, results);

    if (!computes || !IN_HEAD(column)) return;
    if (ends_at_cut(span, direction)) {
        EACH_OF_STATE store_last_value(PASS span, direction, true, IN_STATE, AT(s, d) * power);
    } else {
        EACH_OF_STATE store_last_value(PASS span, direction, false, IN_STATE, AT(s, d) * power);
    }
}

KERNEL {
    const int parts = CEIL_DIV(V, COLUMNS), directions = HAS(states) ? 2 : 1;
    const int column = GROUP_ID % parts * COLUMNS + OWN_TILE * TILE, head = GROUP_ID / (parts * directions) % HEADS;
    const Span span = load_span(PASS GROUP_ID / (parts * directions) / HEADS);
    if (GROUP_ID / parts % directions == FORWARD) scan(PASS span, FORWARD, head, column);
    else scan(PASS span, REVERSE, head, column);
}
