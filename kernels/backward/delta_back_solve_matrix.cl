// Writes `matrices`, `weights` and `gates`, and with a key head's first value head `rows` and `factors` (matrix_chunks.h).
// A work-group owns one step of a unit. Each subgroup multiplies TILE rows of q or k with all those of k.
//
//   stage        shared: a slice of the rows, [q or k, STEP, SLICE_PITCH]; then floats, [P or A, STEP i, PAIR_PITCH]
//   row_factors  shared, [q or k, STEP]
//   token_inputs shared, [gates or beta, STEP]
//   gate_sums    shared, [STEP]
//   peaks        shared: the largest size in N and in P

#include "matrix_chunks.h"

#define TILES (STEP / TILE)
#define SLICE_QUADS 4
#define SLICES (KEY_QUADS / SLICE_QUADS)
#define SLICE_PITCH (SLICE_QUADS + 1)
#define PAIR_PITCH (STEP / 4 + 1)
#define PAIR_QUAD(which, i) (((which) * STEP + (i)) * PAIR_PITCH)

// Adjacent invocations share a row, each with one quad of every slice.
#define OWN_ROWS (2 * STEP * SLICE_QUADS / GROUP)
#define OWN_ROW(n) (((n) * GROUP + LOCAL_ID) / SLICE_QUADS)
#define OWN_QUAD (LOCAL_ID % SLICE_QUADS)
CONSTANT(HELD, OWN_ROWS * SLICES)

// 1 / the norm of a row that was divided by `power`, as the row's factor and for its input.
INLINE float2 row_norms(float squares, float2 scaling) {
    if (NORM == 0) return make2(scaling.y, 1.0f);
    if (scaling.y > 1.0f) {
        const float factor = rsqrt(squares + NORM_EPSILON * scaling.x * scaling.x);
        return make2(factor, factor * scaling.x);
    }
    const float inverse = rsqrt(squares * scaling.y * scaling.y + NORM_EPSILON);
    return make2(inverse * scaling.y, inverse);
}

INLINE void prepare_rows(CONTEXT Span span, int unit, int step, INOUT uint4 held[HELD]) {
    const int key_unit = unit / p.sharing;
    const bool stores = unit == key_unit * p.sharing;
    EACH(n, OWN_ROWS) EACH(slice, SLICES) {
        const int t = min(step * STEP + OWN_ROW(n) % STEP, span.count - 1);
        const int at = TOKEN_KEY_HEAD(span, t, key_unit) * K + 8 * (slice * SLICE_QUADS + OWN_QUAD);
        held[n * SLICES + slice] = OWN_ROW(n) < STEP ? LDW4(q, at) : LDW4(k, at);
    }
    EACH(n, OWN_ROWS) {
        const int which = OWN_ROW(n) / STEP, t = step * STEP + OWN_ROW(n) % STEP, type = which == QUERIES ? q_type : k_type;
        float4 x[2 * SLICES], sizes = splat4(0.0f);
        EACH(slice, SLICES) {
            const uint4 quad = t < span.count ? held[n * SLICES + slice] : make_uint4(0u, 0u, 0u, 0u);
            x[2 * slice] = first_four(type, quad);
            x[2 * slice + 1] = last_four(type, quad);
        }
        EACH(i, 2 * SLICES) sizes = fmax(sizes, fabs(x[i]));
        float size = max4(sizes), squares = 0.0f;
        EACH(bit, 2) size = fmax(size, shuffle_xor(size, 1 << bit));
        const float2 scaling = power_scaling(size, 2);
        EACH(i, 2 * SLICES) {
            x[i] *= scaling.x;
            squares += dot(x[i], x[i]);
        }
        EACH(bit, 2) squares += shuffle_xor(squares, 1 << bit);
        EACH(slice, SLICES) {
            held[n * SLICES + slice] = operand_quad(x[2 * slice], x[2 * slice + 1]);
            if (stores) STW4(rows, ROW_AT(key_unit, which, t) + 8 * (slice * SLICE_QUADS + OWN_QUAD), held[n * SLICES + slice]);
        }
        const float2 norms = row_norms(squares, scaling);
        const float factor = is_finite(squares) ? norms.x : NOT_A_NUMBER;
        if (OWN_QUAD == 0) {
            row_factors[OWN_ROW(n)] = factor;
            if (stores) STW2(factors, FACTORS_AT(key_unit, which, t), make_uint2(as_uint(factor), as_uint(norms.y)));
        }
    }
}

// The gate and beta of the invocation's token.
INLINE float2 load_token(CONTEXT Span span, int unit, int step) {
    const int t = step * STEP + LOCAL_ID % STEP, at = TOKEN_HEAD(span, min(t, span.count - 1), unit);
    const float gate = HAS(g) ? LD(g, at) : 0.0f, strength = LD(beta, at);
    return t < span.count ? make2(floor_gate(gate), strength) : make2(0.0f, 0.0f);
}

// The sum of the gates up to token t: that of their multiples of 1 / 256, and the rest.
INLINE float2 sum_of_gates(CONTEXT int t) {
    float2 sum = make2(0.0f, 0.0f);
    EACH(n, STEP / 4) {
        const float4 gate = first_of(token_inputs[n], t + 1 - 4 * n), coarse = rint(gate * 256.0f) * (1.0f / 256.0f);
        sum += make2(sum4(coarse), sum4(gate - coarse));
    }
    return sum;
}

INLINE void store_weights(CONTEXT int unit, int step, int t, float2 token) {
    const float2 own = gate_sums[t];
    const float a = decay_between(own, make2(0.0f, 0.0f)), b = decay_between(gate_sums[STEP - 1], own);
    const float of_query = p.scale * row_factors[t], of_key = row_factors[STEP + t], strength = token.y;
    ST4(weights, WEIGHTS_AT(unit, step, FORWARD, t), make4(-a * of_key, strength, b * (strength * of_key), 0.0f));
    ST4(weights, WEIGHTS_AT(unit, step, REVERSE, t), make4(b * of_key, strength, -a * (strength * of_key), a * of_query));
    ST4(gates, GATES_AT(unit, step * STEP + t), make4(own.x, own.y, strength, token.x));
}

// Turns column j of A into that of N, by substitution.
INLINE void solve_column(CONTEXT INOUT float column[STEP]) {
    float written[STEP];  // beta_l N[l,j]
    EACH(i, STEP) {
        float sums[2];
        sums[0] = column[i];
        sums[1] = 0.0f;
        EACH(n, STEP / 4) if (4 * n < i) {
            const float4 entries = as_float4(stage[PAIR_QUAD(KEYS, i) + n]);
            EACH(l, 4) if (4 * n + l < i) sums[l % 2] = fma(part4(entries, l), written[4 * n + l], sums[l % 2]);
        }
        column[i] = -(sums[0] + sums[1]);
        written[i] = column[i] * part4(token_inputs[(STEP + i) / 4], i % 4);
    }
}

INLINE float2 matrix_scaling(CONTEXT int kind) { return power_scaling(as_float(peaks[kind]), OPERAND_EXPONENT); }

INLINE void store_column(CONTEXT int unit, int step, int kind, int j, float column[STEP], float multiplier) {
    EACH(n, STEP / 8) if (8 * n / TILE >= j / TILE) {
        float4 high[2], low[2];
        EACH(l, 2) {
            const int i = 8 * n + 4 * l;
            const float4 whole = make4(column[i], column[i + 1], column[i + 2], column[i + 3]) * multiplier;
            high[l] = make4(leading_bits(whole.x), leading_bits(whole.y), leading_bits(whole.z), leading_bits(whole.w));
            low[l] = whole - high[l];
        }
        const int at = MATRICES_AT(unit, step) + 8 * (n % TILE_QUADS * TILE + j % TILE);
        STW4(matrices, at + MATRIX_TILE(kind, 0, 8 * n / TILE, j / TILE) * TILE * TILE, operand_quad(high[0], high[1]));
        STW4(matrices, at + MATRIX_TILE(kind, 1, 8 * n / TILE, j / TILE) * TILE * TILE, operand_quad(low[0], low[1]));
    }
}

KERNEL {
    const int unit = GROUP_ID / STEPS, step = GROUP_ID % STEPS;
    const int which = SUBGROUP_ID / TILES, first_row = SUBGROUP_ID % TILES * TILE;
    const Span span = load_span(PASS unit / HEADS);
    const float2 token = load_token(PASS span, unit, step);
    uint4 held[HELD];
    prepare_rows(PASS span, unit, step, held);
    if (LOCAL_ID < 2 * STEP) QUAD_FLOAT(token_inputs, 0, LOCAL_ID) = LOCAL_ID < STEP ? token.x : token.y;
    if (LOCAL_ID < 2) peaks[LOCAL_ID] = 0u;

    MatrixC products[TILES];
    EACH(j, TILES) products[j] = matrix_fill(0.0f);
    EACH(slice, SLICES) {
        EACH(n, OWN_ROWS) stage[OWN_ROW(n) * SLICE_PITCH + OWN_QUAD] = held[n * SLICES + slice];
        BARRIER();
        if (slice == 0 && LOCAL_ID < STEP) gate_sums[LOCAL_ID] = sum_of_gates(PASS LOCAL_ID);
        EACH(d, SLICE_QUADS / TILE_QUADS) {
            MatrixA a;
            MatrixB b;
            LOAD_A(a, stage, SUBGROUP_ID * TILE * SLICE_PITCH + d * TILE_QUADS, SLICE_PITCH);
            EACH(j, TILES) {
                LOAD_B_T(b, stage, (STEP + j * TILE) * SLICE_PITCH + d * TILE_QUADS, SLICE_PITCH);
                products[j] = matrix_mad(a, b, products[j]);
            }
        }
        BARRIER();
    }

    EACH(tile, TILES) EACH_ELEMENT {
        const int i = first_row + LANE_ROW + ELEMENT_ROW(e), j = tile * TILE + LANE_COLUMN + ELEMENT_COLUMN(e);
        const float product = ELEMENT(products[tile], e) * row_factors[which * STEP + i] * row_factors[STEP + j];
        const float pair = product * decay_between(gate_sums[i], gate_sums[j]);
        QUAD_WORD(stage, PAIR_QUAD(which, i), j) = j + which <= i ? as_uint(pair) : 0u;
    }
    BARRIER();

    // The first STEP invocations each take a column of N, and the next ones a column of P.
    const int kind = LOCAL_ID / STEP, j = LOCAL_ID % STEP;
    float column[STEP], size = 0.0f;
    EACH(i, STEP) column[i] = 0.0f;
    if (kind <= OF_P) {
        EACH(i, STEP) column[i] = as_float(QUAD_WORD(stage, PAIR_QUAD(kind == OF_N ? KEYS : QUERIES, i), j));
        if (kind == OF_N) solve_column(PASS column);
        else store_weights(PASS unit, step, j, token);
        EACH(i, STEP) size = fmax(size, fabs(column[i]));
        RAISE(peaks[kind], size_bits(size));
    }
    BARRIER();

    const float2 of_n = matrix_scaling(PASS OF_N), of_p = matrix_scaling(PASS OF_P);
    if (kind <= OF_P) store_column(PASS unit, step, kind, j, column, kind == OF_N ? of_n.x : of_p.x);
    if (LOCAL_ID < 2) {
        const float2 decay = decay_of(gate_sums[STEP - 1].x + gate_sums[STEP - 1].y);
        ST4(weights, WEIGHTS_AT(unit, step, LOCAL_ID, STEP), make4(decay.x + decay.y, of_n.y, of_p.y * p.scale, 0.0f));
    }
}
