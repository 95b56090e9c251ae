// Carries S forward through a span's steps, and beside that dS in reverse. It writes `columns`, `states` and `powers`
// (matrix_chunks.h). A work-group owns COLUMNS columns of one head in one direction, and a subgroup TILE of them.
//
// Everything is transposed, so that each product's result is the next one's A operand:
//   S^T [TILE, K]  ->  x^T  ->  r^T [TILE, STEP]  ->  S^T
// Sums over tokens cancel when keys are alike, so their operands come as two float16 halves each. While a step
// is computed, the next one's loads are held in registers.
//
//   step_rows      shared, [q or k, STEP, ROW_PITCH]
//   step_matrices  shared, [TILE j, MATRIX_PITCH], with the tiles side by side
//   step_weights   shared, [STEP + 1]
//   values         shared, [STEP, VALUE_PITCH]: v or do, which the step replaces with r or dw

#include "../include/matrix_operand.h"
#include "matrix_chunks.h"
#include "span_ends.h"

#define TILES (STEP / TILE)
#define KEY_TILES (K / TILE)
#define COLUMNS (GROUP / SUBGROUP * TILE)
#define ROW_PITCH (KEY_QUADS + 1)
#define MATRIX_PITCH (2 * MATRIX_QUADS / TILE + 1)
#define VALUE_QUADS (COLUMNS / 4)
#define VALUE_PITCH (VALUE_QUADS + 1)
#define ROW_TILE(which, i, d) (((which) * STEP + (i) * TILE) * ROW_PITCH + (d) * TILE_QUADS)
#define IN_HEAD(column) (V % COLUMNS == 0 || (column) < V)

// A lane's share of [TILE columns, STEP tokens], and of [TILE columns, K].
CONSTANT(OF_STEP, TILES * ELEMENTS)
CONSTANT(OF_STATE, KEY_TILES * ELEMENTS)
#define TOKEN(n) ((n) / ELEMENTS * TILE + matrix_column((n) % ELEMENTS))
#define VALUE(n) QUAD_FLOAT(values, TOKEN(n) * VALUE_PITCH + SUBGROUP_ID * (TILE / 4), matrix_row((n) % ELEMENTS))

// Where each thing waits in `held`. Only the reverse direction takes q and P.
#define ROW_ITEMS (STEP * KEY_QUADS)
#define HELD_ROWS(which) ((which) * ROUNDS(ROW_ITEMS))
#define HELD_MATRICES HELD_ROWS(2)
#define HELD_WEIGHTS (HELD_MATRICES + ROUNDS(2 * MATRIX_QUADS))
CONSTANT(HELD, HELD_WEIGHTS + 1)
CONSTANT(HELD_VALUES, STEP * VALUE_QUADS / GROUP)
#define MATRIX_ITEMS (direction == FORWARD ? MATRIX_QUADS : 2 * MATRIX_QUADS)
#define EACH_ROW_ROUND EACH(which, 2) if (which == KEYS || direction == REVERSE) EACH(n, ROUNDS(ROW_ITEMS))
#define EACH_MATRIX_ROUND EACH(n, ROUNDS(2 * MATRIX_QUADS)) if (n * GROUP < MATRIX_ITEMS)
#define MOVED_TOKEN(n) (((n) * GROUP + LOCAL_ID) / VALUE_QUADS)
#define MOVED_QUAD (LOCAL_ID % VALUE_QUADS)

// Starts the loads for the span's step `index`. Past the span's end, its last token stands in.
INLINE void fetch(CONTEXT Span span, int direction, int head, int first_column, int index, INOUT uint4 held[HELD],
                  INOUT uint2 held_values[HELD_VALUES]) {
    const int chunk = span.chunk + index / STEPS, step = index % STEPS;
    const int unit = chunk * HEADS + head, key_unit = chunk * p.key_heads + head / p.sharing;
    EACH_ROW_ROUND held[HELD_ROWS(which) + n] = LDW4(rows, ROW_AT(key_unit, which, step * STEP) + 8 * ITEM(n, ROW_ITEMS));
    EACH_MATRIX_ROUND held[HELD_MATRICES + n] = LDW4(matrices, MATRICES_AT(unit, step) + 8 * ITEM(n, MATRIX_ITEMS));
    held[HELD_WEIGHTS] = LDW4(weights, WEIGHTS_AT(unit, step, direction, ITEM(0, STEP + 1)));
    EACH(n, HELD_VALUES) {
        const int t = min(index * STEP + MOVED_TOKEN(n), span.count - 1), column = first_column + 4 * MOVED_QUAD;
        const int at = TOKEN_HEAD(span, t, head) * V + (IN_HEAD(column) ? column : 0);
        held_values[n] = direction == FORWARD ? LDW2(v, at) : LDW2(d_out, at);
    }
}

INLINE void share(CONTEXT int direction, uint4 held[HELD], uint2 held_values[HELD_VALUES]) {
    EACH_ROW_ROUND if (HAS_ITEM(n, ROW_ITEMS)) {
        const int i = n * GROUP + LOCAL_ID;
        step_rows[(which * STEP + i / KEY_QUADS) * ROW_PITCH + i % KEY_QUADS] = held[HELD_ROWS(which) + n];
    }
    EACH_MATRIX_ROUND if (HAS_ITEM(n, MATRIX_ITEMS)) {
        const int i = n * GROUP + LOCAL_ID;
        step_matrices[i % TILE * MATRIX_PITCH + i / TILE] = held[HELD_MATRICES + n];
    }
    if (LOCAL_ID <= STEP) step_weights[LOCAL_ID] = as_float4(held[HELD_WEIGHTS]);
    EACH(n, HELD_VALUES) {
        values[MOVED_TOKEN(n) * VALUE_PITCH + MOVED_QUAD] = unpack4(direction == FORWARD ? v_type : d_out_type, held_values[n]);
    }
}

// A running maximum in four chains, which do not wait for each other.
INLINE float4 with_size(float4 sizes, float x) { return make4(sizes.y, sizes.z, sizes.w, fmax(sizes.x, fabs(x))); }

INLINE float size_of(float x[OF_STEP]) {
    float4 sizes = splat4(0.0f);
    EACH(n, OF_STEP) sizes = with_size(sizes, x[n]);
    return max4(sizes);
}

INLINE float2 subgroup_scaling(float size, int exponent) { return power_scaling(as_float(subgroup_largest(size_bits(size))), exponent); }

// Tile i of x times `multiplier` as an operand: rounded, or its high or its low half.
#define ROUNDED 0
#define HIGH 1
#define LOW 2
INLINE MatrixA step_operand(CONTEXT float x[OF_STEP], int i, float multiplier, int part) {
    MatrixC tile = matrix_fill(0.0f);
    EACH_ELEMENT {
        const float whole = x[i * ELEMENTS + e] * multiplier;
        ELEMENT(tile, e) = part == ROUNDED ? whole : part == HIGH ? leading_bits(whole) : whole - leading_bits(whole);
    }
    return matrix_operand(PASS tile);
}

// A half of N or P, to take tile `from` of the tokens to tile `to`. The reverse direction takes the transpose.
INLINE MatrixB matrix_between(CONTEXT int direction, int kind, int is_low, int from, int to) {
    MatrixB b;
    if (direction == FORWARD) {
        LOAD_B(b, step_matrices, MATRIX_TILE(kind, is_low, to, from) * TILE_QUADS, MATRIX_PITCH);
    } else {
        LOAD_B_T(b, step_matrices, MATRIX_TILE(kind, is_low, from, to) * TILE_QUADS, MATRIX_PITCH);
    }
    return b;
}

// Adds N or P times x to `sums`, and returns the power of x. P's operand is do, whose high half is all of it.
INLINE float add_product(CONTEXT int direction, int kind, float x[OF_STEP], INOUT float sums[OF_STEP]) {
    const float2 scaling = subgroup_scaling(size_of(x), OPERAND_EXPONENT);
    const float power = scaling.y * (kind == OF_N ? step_weights[STEP].y : step_weights[STEP].z);
    MatrixA high[TILES], low[TILES];
    EACH(i, TILES) {
        high[i] = step_operand(PASS x, i, scaling.x, kind == OF_N ? HIGH : ROUNDED);
        if (kind == OF_N) low[i] = step_operand(PASS x, i, scaling.x, LOW);
    }
    EACH(to, TILES) {
        MatrixC sum = matrix_fill(0.0f);
        EACH(from, TILES) if (direction == FORWARD ? from <= to : from >= to) {
            const MatrixB b = matrix_between(PASS direction, kind, 0, from, to);
            sum = matrix_mad(high[from], matrix_between(PASS direction, kind, 1, from, to), sum);
            if (kind == OF_N) sum = matrix_mad(low[from], b, sum);
            sum = matrix_mad(high[from], b, sum);
        }
        EACH_ELEMENT sums[to * ELEMENTS + e] = fma(ELEMENT(sum, e), power, sums[to * ELEMENTS + e]);
    }
    return scaling.y;
}

INLINE MatrixC state_tile(float s[OF_STATE], int d) {
    MatrixC tile = matrix_fill(0.0f);
    EACH_ELEMENT ELEMENT(tile, e) = s[d * ELEMENTS + e];
    return tile;
}

INLINE void keep_state(CONTEXT int unit, int direction, int column, float s[OF_STATE], float power) {
    const int first = STATE_AT(unit, direction, column);
    EACH(d, KEY_TILES) EACH_ELEMENT {
        const uint pair = matrix_pair(state_tile(s, d), e);
        const int at = ((d * TILE_QUADS + (matrix_column(e) >> 3)) * TILE + matrix_row(e)) * 8 + (matrix_column(e) & 7);
        if (((LANE_ID * ELEMENTS | e) & PAIR_BIT) == 0) STW(states, first + at, pair);
    }
    if (LANE_ID == 0) ST(powers, POWERS_AT(unit, column) + STATE_POWER(direction), power);
}

// Adds the term of x or y in which k reads the state. Returns the largest size in s.
INLINE float read_state(CONTEXT float s[OF_STATE], float power, INOUT float x[OF_STEP]) {
    MatrixC sums[TILES];
    float4 sizes = splat4(1.0f / 16384.0f);  // not 0, which would let the power fall without bound
    EACH(i, TILES) sums[i] = matrix_fill(0.0f);
    EACH(d, KEY_TILES) {
        const MatrixA a = matrix_operand(PASS state_tile(s, d));
        EACH(i, TILES) {
            MatrixB b;
            LOAD_B_T(b, step_rows, ROW_TILE(KEYS, i, d), ROW_PITCH);
            sums[i] = matrix_mad(a, b, sums[i]);
        }
        EACH_ELEMENT sizes = with_size(sizes, s[d * ELEMENTS + e]);
    }
    EACH(n, OF_STEP) x[n] = fma(ELEMENT(sums[n / ELEMENTS], n % ELEMENTS), step_weights[TOKEN(n)].x * power, x[n]);
    return max4(sizes);
}

// Takes the state past the step, in which k writes r or dw, and q writes do. Returns its new power.
INLINE float write_state(CONTEXT int direction, INOUT float s[OF_STATE], float power, float size, float solved[OF_STEP], float given[OF_STEP]) {
    float by_key[OF_STEP], by_query[OF_STEP];
    EACH(n, OF_STEP) {
        by_key[n] = solved[n] * step_weights[TOKEN(n)].z;
        by_query[n] = direction == REVERSE ? given[n] * step_weights[TOKEN(n)].w : 0.0f;
    }
    // Rows are below 8, so each of the new state's three terms stays below 2^14.
    const float kept = step_weights[STEP].x * power, written = direction == REVERSE ? fmax(size_of(by_key), size_of(by_query)) : size_of(by_key);
    const float2 scaling = subgroup_scaling(fmax(size * kept, written * to_float(8 * STEP)), 13);
    MatrixA high[TILES], low[TILES], outputs[TILES];
    EACH(i, TILES) {
        high[i] = step_operand(PASS by_key, i, scaling.x, HIGH);
        low[i] = step_operand(PASS by_key, i, scaling.x, LOW);
        if (direction == REVERSE) outputs[i] = step_operand(PASS by_query, i, scaling.x, ROUNDED);
    }
    EACH(d, KEY_TILES) {
        MatrixC sum = matrix_fill(0.0f);
        EACH(i, TILES) {
            MatrixB b;
            LOAD_B(b, step_rows, ROW_TILE(KEYS, i, d), ROW_PITCH);
            sum = matrix_mad(high[i], b, matrix_mad(low[i], b, sum));
            if (direction == REVERSE) {
                LOAD_B(b, step_rows, ROW_TILE(QUERIES, i, d), ROW_PITCH);
                sum = matrix_mad(outputs[i], b, sum);
            }
        }
        // Matrix units round their sums towards zero, so the state itself is added outside them.
        EACH_ELEMENT s[d * ELEMENTS + e] = fma(s[d * ELEMENTS + e], kept * scaling.x, ELEMENT(sum, e));
    }
    return scaling.y;
}

INLINE void scan(CONTEXT Span span, int direction, int head, int first_column) {
    const int column = first_column + SUBGROUP_ID * TILE, steps = CEIL_DIV(span.count, CHUNK) * STEPS;
#define INDEX(done) (direction == FORWARD ? (done) : steps - 1 - (done))
#define IN_STATE(n) ((head * K + TOKEN(n)) * V + column + matrix_row((n) % ELEMENTS))
    uint4 held[HELD];
    uint2 held_values[HELD_VALUES];
    if (steps > 0) fetch(PASS span, direction, head, first_column, INDEX(0), held, held_values);

    // The state is s times `power`. A span without tokens hands it on exactly.
    float s[OF_STATE], first_size = 0.0f;
    EACH(n, OF_STATE) s[n] = IN_HEAD(column) ? first_value(PASS span, direction, IN_STATE(n)) : 0.0f;
    EACH(n, OF_STATE) first_size = fmax(first_size, fabs(s[n]));
    const float2 first_scaling = steps > 0 ? subgroup_scaling(first_size, 13) : make2(1.0f, 1.0f);
    EACH(n, OF_STATE) s[n] *= first_scaling.x;
    float power = first_scaling.y;
    if (steps > 0) share(PASS direction, held, held_values);
    BARRIER();

    NO_UNROLL for (int done = 0; done < steps; done++) {
        const int unit = (span.chunk + INDEX(done) / STEPS) * HEADS + head, step = INDEX(done) % STEPS;
        const bool keeps = HAS(states) && IN_HEAD(column);
        fetch(PASS span, direction, head, first_column, INDEX(min(done + 1, steps - 1)), held, held_values);
        if (keeps && done % STEPS == 0) keep_state(PASS unit, direction, column, s, power);

        float given[OF_STEP], solved[OF_STEP], weighted[OF_STEP], output_power = 0.0f;
        EACH(n, OF_STEP) {
            given[n] = VALUE(n);
            solved[n] = direction == FORWARD ? given[n] : 0.0f;
        }
        if (direction == REVERSE) output_power = add_product(PASS direction, OF_P, given, solved);
        const float size = read_state(PASS s, power, solved);
        EACH(n, OF_STEP) weighted[n] = solved[n] * step_weights[TOKEN(n)].y;
        add_product(PASS direction, OF_N, weighted, solved);
        const float2 scaling = subgroup_scaling(size_of(solved), OPERAND_EXPONENT);
        power = write_state(PASS direction, s, power, size, solved, given);
        EACH(n, OF_STEP) VALUE(n) = solved[n] * scaling.x;
        if (keeps && LANE_ID == 0) {
            ST(powers, POWERS_AT(unit, column) + COLUMNS_POWER(direction, step), scaling.y);
            if (direction == REVERSE) ST(powers, POWERS_AT(unit, column) + OUTPUT_POWER(step), output_power);
        }
        BARRIER();

        float4 results[HELD_VALUES];
        EACH(n, HELD_VALUES) results[n] = values[MOVED_TOKEN(n) * VALUE_PITCH + MOVED_QUAD];
        share(PASS direction, held, held_values);
        BARRIER();
        if (HAS(states) && IN_HEAD(first_column + 4 * MOVED_QUAD)) EACH(n, HELD_VALUES) {
            const uint2 words = make_uint2(operand_halves(results[n].x, results[n].y), operand_halves(results[n].z, results[n].w));
            STW2(columns, COLUMNS_AT(unit, direction, step * STEP + MOVED_TOKEN(n)) + first_column + 4 * MOVED_QUAD, words);
        }
    }
    if (IN_HEAD(column)) EACH(n, OF_STATE) store_last_value(PASS span, direction, IN_STATE(n), s[n] * power);
}

KERNEL {
    const int tiles = CEIL_DIV(V, COLUMNS), directions = HAS(states) ? 2 : 1, first_column = GROUP_ID % tiles * COLUMNS;
    const int head = GROUP_ID / (tiles * directions) % HEADS;
    const Span span = load_span(PASS GROUP_ID / (tiles * directions) / HEADS);
    if (GROUP_ID / tiles % directions == FORWARD) scan(PASS span, FORWARD, head, first_column);
    else scan(PASS span, REVERSE, head, first_column);
}
