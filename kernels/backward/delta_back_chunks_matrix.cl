// Each chunk's gradients, from its S, dS, r and dw (matrix_chunks.h). A work-group owns a unit, and a subgroup
// TILE tokens i and one side: half of K, and the pairs dP or dA. Value heads that share a key head have a launch each,
// in the order of p.head, and the last stores dq and dk.
//
//   dv_i = beta_i dw_i      dbeta_i = dw_i . r_i      dP[i,j] = D[i,j] do_i . w_j      dA[i,j] = -D[i,j] dv_i . w_j
//   dq_i = a_i S do_i + sum of dP[i,j] k_j
//   dk_i = b_i dS w_i - a_i S dv_i + sum of (dA[i,j] + dA[j,i]) k_j + dP[j,i] q_j
//
// Times q or k, each term belongs to the gradients of the gates whose decays it has. A pair's term goes to all tokens
// up to i, and is taken from those up to j again. Terms with no decay are left out, since they would drown faint ones.
//
//   stage         shared. First a slice of V: [CHUNK, do or dw or r] and [SLICE, S or dS]. Then [CHUNK, q or k], which
//                 their gradients replace, and [TILE i, tiles of dP and of dA].
//   gate_sums     shared, [CHUNK], from the chunk's start;  strengths: beta
//   row_factors   shared, [q or k, CHUNK], as shares of the largest. Staging multiplies a row by the factor's power of
//                 two, which is exact, and leaves the mantissa to the pairs.
//   gate_terms    shared, [to the token and earlier ones or to later ones, side, CHUNK]
//   column_terms  shared, [dP or dA, tile, TILE j]: the pairs' terms, summed over a tile's i
//   state_terms   shared: each subgroup's share of S . dS
//   along         shared, [q or k, side, CHUNK]: the product of a row with its gradient
//   peaks         shared: the largest size in dP and in dA
//   partial       [key unit, dq or dk, each invocation's own]: the sums so far, if value heads share the key head

#include "../include/half_pairs.h"
#include "../include/matrix_transposed.h"
#include "matrix_chunks.h"

#define MOVERS GROUP
#define TILES (CHUNK / TILE)
#define OWN_TILES (K / 2 / TILE)
CONSTANT(OWN_PAIRS, TILES)
CONSTANT(OWN_SUMS, OWN_TILES)
CONSTANT(OF_TILE, ELEMENTS)
// Later tokens have more pairs. Subgroups TILES apart share a scheduler, so the second side counts down.
#define SIDE (SUBGROUP_ID / TILES & 1)
#define OWN_TILE ((SUBGROUP_ID ^ -SIDE) & (TILES - 1))
#define OWN_TOKEN(e) (OWN_TILE * TILE + LANE_ROW + ELEMENT_ROW(e))
#define OWN_QUAD(d) ((SIDE * OWN_TILES + (d)) * TILE_QUADS)
// Pairs above the diagonal are worked out too, since branches would make each product wait for its load, and keep arrays
// of tiles out of registers. They come first, and are stored where the diagonal's then overwrites them.
#define OWN_PAIR(j) PAIR_TILE(SIDE, OWN_TILE, min(j, OWN_TILE))
#define EACH_ROW EACH_ELEMENT if (ROW_SLOT(e) == e)
#define LEADS_ROW ((LANE_ID * ELEMENTS & ~ROW_BITS) == 0)
#define LEADS_COLUMN ((LANE_ID * ELEMENTS & ROW_BITS) == 0)
#define OF_DP 0
#define OF_DA 1

#define SLICE 32
#define SLICE_QUADS (SLICE / 8)
#define TOKEN_PITCH (3 * SLICE_QUADS + 1)
#define WIDE_PITCH (2 * KEY_QUADS + 1)
#define PAIR_PITCH (2 * TRIANGLE(CHUNK) * TILE_QUADS + 1)
#define OF_DO 0
#define OF_DW 1
#define OF_R 2
#define STAGED_TOKEN(kind, t) ((t) * TOKEN_PITCH + (kind) * SLICE_QUADS)
#define STAGED_STATE(direction, column) (CHUNK * TOKEN_PITCH + (column) * WIDE_PITCH + (direction) * KEY_QUADS)
#define STAGED_ROW(which, t) ((t) * WIDE_PITCH + (which) * KEY_QUADS)
#define PAIR_TILE(kind, i, j) ((kind) * TRIANGLE(CHUNK) + IN_TRIANGLE(i, j))
#define STAGED_PAIRS(tile) (CHUNK * WIDE_PITCH + (tile) * TILE_QUADS)
// The word that has element e of a staged tile, and of the own tile d of q or k.
#define TILE_WORD(at, pitch, e) PLACED_WORD(stage, (at) + LANE_ROW * (pitch), LANE_COLUMN >> 1, 4 * ELEMENT_ROW(e) * (pitch) + (ELEMENT_COLUMN(e) >> 1))
#define ROW_WORD(which, d, e) TILE_WORD(STAGED_ROW(which, OWN_TILE * TILE) + OWN_QUAD(d), WIDE_PITCH, e)
#define ROW_LIFT 32.0f  // keeps rows with small factors clear of float16's subnormals

// Loads are held in registers while the slice before is multiplied. The rows follow the last slice.
#define TOKEN_ITEMS (CHUNK * SLICE_QUADS)
#define STATE_ITEMS (SLICE * KEY_QUADS)
#define ROW_ITEMS (2 * CHUNK * KEY_QUADS)
#define HELD_TOKENS(kind, n) (3 * (n) + (kind))
#define HELD_STATE(direction, n) (3 * ROUNDS(TOKEN_ITEMS) + 2 * (n) + (direction))
CONSTANT(SLICE_LOADS, HELD_STATE(0, ROUNDS(STATE_ITEMS)))
CONSTANT(HELD, SLICE_LOADS > ROUNDS(ROW_ITEMS) ? SLICE_LOADS : ROUNDS(ROW_ITEMS))

// The power that each kind of operand has in all of a chunk.
struct Powers {
    float output_gradient, written_gradient, residual, state, state_gradient, query, key;
};
#ifndef GLSL
typedef struct Powers Powers;
#endif

INLINE float inverse_power(float power) { return as_float((254u << 23) - as_uint(power)); }
INLINE float power_of(float factor) { return as_float(as_uint(factor) & 0x7f800000u); }
INLINE float mantissa_of(float factor) { return as_float((as_uint(factor) & 0x007fffffu) | 0x3f800000u); }
#define MANTISSA(which, t) mantissa_of(row_factors[(which) * CHUNK + (t)])

INLINE uint4 times_power(uint4 quad, float power) {
    const uint both = operand_halves(power, power);
    return make_uint4(fma_halves(quad.x, both, 0u), fma_halves(quad.y, both, 0u), fma_halves(quad.z, both, 0u), fma_halves(quad.w, both, 0u));
}

// The lane's elements of the own tile d of q or k. An operand has them all, if it lies as sums do.
INLINE void load_row_tile(CONTEXT int which, int d, INOUT float x[OF_TILE]) {
    if (LAYOUT_DIGIT(8) == 0) {
        EACH_ELEMENT {
            const float2 pair = unpack_halves(ROW_WORD(which, d, e));
            x[e] = LEADS_PAIR(e) ? pair.x : pair.y;
        }
        return;
    }
    MatrixA a;
    LOAD_A(a, stage, STAGED_ROW(which, OWN_TILE * TILE) + OWN_QUAD(d), WIDE_PITCH);
#ifdef GLSL
    EACH_ELEMENT x[e] = float(OPERAND_ELEMENT(a, e));
#else
    EACH_ELEMENT x[e] = e % 2 == 0 ? unpack_halves(word_of(a, e / 2)).x : unpack_halves(word_of(a, e / 2)).y;
#endif
}

// Finds the powers, and fills `gate_sums`, `strengths` and `row_factors`.
INLINE Powers share_tokens(CONTEXT int key_unit, int unit) {
    const int t = LOCAL_ID % CHUNK, which = LOCAL_ID / CHUNK % 2;
    const float4 own = LD4(gates, GATES_AT(unit, t)), first_step = LD4(gates, GATES_AT(unit, STEP - 1));
    const float factor = LD(factors, FACTORS_AT(key_unit, which, t));
    float4 of_columns = splat4(0.0f), of_others = splat4(0.0f);
    EACH(n, CEIL_DIV(V / TILE, SUBGROUP)) {
        const int at = POWERS_AT(unit, min((n * SUBGROUP + LANE_ID) * TILE, V - TILE));
        of_columns = fmax(of_columns, LD4(powers, at));
        of_others = fmax(of_others, LD4(powers, at + 4));
    }
    float of_rows[2];
    EACH(kind, 2) {
        float size = 1.2e-38f;
        EACH(n, CEIL_DIV(CHUNK, SUBGROUP)) {
            size = fmax(size, as_float(size_bits(LD(factors, FACTORS_AT(key_unit, kind, (n * SUBGROUP + LANE_ID) % CHUNK)))));
        }
        of_rows[kind] = power_of(largest_of(size));
    }

    if (LOCAL_ID < CHUNK) {
        gate_sums[t] = t < STEP ? make2(own.x, own.y) : make2(own.x + first_step.x, own.y + first_step.y);
        strengths[t] = own.z;
    }
    if (LOCAL_ID < 2 * CHUNK) row_factors[LOCAL_ID] = factor * inverse_power(which == QUERIES ? of_rows[QUERIES] : of_rows[KEYS]);
    if (LOCAL_ID < 2) peaks[LOCAL_ID] = 0u;
    Powers largest;
    largest.residual = largest_of(fmax(of_columns.x, of_columns.y));
    largest.written_gradient = largest_of(fmax(of_columns.z, of_columns.w));
    largest.output_gradient = largest_of(fmax(of_others.x, of_others.y));
    largest.state = largest_of(of_others.z);
    largest.state_gradient = largest_of(of_others.w);
    largest.query = of_rows[QUERIES] * (1.0f / ROW_LIFT);
    largest.key = of_rows[KEYS] * (1.0f / ROW_LIFT);
    return largest;
}

INLINE void fetch_slice(CONTEXT Span span, int unit, int first, INOUT uint4 held[HELD], INOUT float held_powers[SLICE_LOADS]) {
    EACH(n, ROUNDS(TOKEN_ITEMS)) {
        const int t = ITEM(n, TOKEN_ITEMS) / SLICE_QUADS, column = first + ITEM(n, TOKEN_ITEMS) % SLICE_QUADS * 8;
        held[HELD_TOKENS(OF_DO, n)] = LDW4(d_out, TOKEN_HEAD(span, min(t, span.count - 1), unit) * V + column);
        EACH(direction, 2) {
            const int at = HELD_TOKENS(direction == FORWARD ? OF_R : OF_DW, n);
            held[at] = LDW4(columns, COLUMNS_AT(unit, direction, t) + column);
            held_powers[at] = LD(powers, POWERS_AT(unit, column) + COLUMNS_POWER(direction, t / STEP));
        }
    }
    EACH(n, ROUNDS(STATE_ITEMS)) EACH(direction, 2) {
        const int i = ITEM(n, STATE_ITEMS);
        held[HELD_STATE(direction, n)] = LDW4(states, STATE_AT(unit, direction, first) + 8 * i);
        held_powers[HELD_STATE(direction, n)] = LD(powers, POWERS_AT(unit, first + i / KEY_QUADS) + STATE_POWER(direction));
    }
}

// Brings what is held to the chunk's powers, and stores dv on the way. Returns the invocation's share of S . dS.
INLINE float stage_slice(CONTEXT Span span, int unit, int first, Powers common_powers, uint4 held[HELD], float held_powers[SLICE_LOADS]) {
#define RESCALED(at, power) times_power(held[at], held_powers[at] * inverse_power(power))
    EACH(n, ROUNDS(TOKEN_ITEMS)) if (HAS_ITEM(n, TOKEN_ITEMS)) {
        const int t = (n * GROUP + LOCAL_ID) / SLICE_QUADS, quad = LOCAL_ID % SLICE_QUADS;
        const uint4 given = held[HELD_TOKENS(OF_DO, n)], dw = held[HELD_TOKENS(OF_DW, n)];
        const float shrink = inverse_power(common_powers.output_gradient);
        stage[STAGED_TOKEN(OF_DO, t) + quad] = operand_quad(first_four(d_out_type, given) * shrink, last_four(d_out_type, given) * shrink);
        stage[STAGED_TOKEN(OF_DW, t) + quad] = RESCALED(HELD_TOKENS(OF_DW, n), common_powers.written_gradient);
        stage[STAGED_TOKEN(OF_R, t) + quad] = RESCALED(HELD_TOKENS(OF_R, n), common_powers.residual);
        const float strength = strengths[t] * held_powers[HELD_TOKENS(OF_DW, n)];
        const uint2 low = pack4(d_v_type, first_four(TYPE_F16, dw) * strength), high = pack4(d_v_type, last_four(TYPE_F16, dw) * strength);
        if (t < span.count) STW4(d_v, TOKEN_HEAD(span, t, unit) * V + first + 8 * quad, make_uint4(low.x, low.y, high.x, high.y));
    }
    float sum = 0.0f;
    EACH(n, ROUNDS(STATE_ITEMS)) if (HAS_ITEM(n, STATE_ITEMS)) {
        const int i = n * GROUP + LOCAL_ID, column = i / (TILE * KEY_QUADS) * TILE + i % TILE, quad = i / TILE % KEY_QUADS;
        const uint4 s = RESCALED(HELD_STATE(FORWARD, n), common_powers.state), ds = RESCALED(HELD_STATE(REVERSE, n), common_powers.state_gradient);
        stage[STAGED_STATE(FORWARD, column) + quad] = s;
        stage[STAGED_STATE(REVERSE, column) + quad] = ds;
        sum += dot(first_four(TYPE_F16, s), first_four(TYPE_F16, ds)) + dot(last_four(TYPE_F16, s), last_four(TYPE_F16, ds));
    }
    return sum;
}

INLINE void fetch_rows(CONTEXT int key_unit, INOUT uint4 held[HELD]) {
    EACH(n, ROUNDS(ROW_ITEMS)) held[n] = LOAD_ITEM(rows, ROW_AT(key_unit, 0, 0), n, ROW_ITEMS);
}

INLINE void stage_rows(CONTEXT uint4 held[HELD]) {
    EACH(n, ROUNDS(ROW_ITEMS)) if (HAS_ITEM(n, ROW_ITEMS)) {
        const int i = n * GROUP + LOCAL_ID, row = i / KEY_QUADS;
        stage[STAGED_ROW(row / CHUNK, row % CHUNK) + i % KEY_QUADS] = times_power(held[n], power_of(row_factors[row]) * ROW_LIFT);
    }
}

// Adds a slice's share of S do, S dw and dS r, and of the products of do or dw with r.
INLINE void multiply_slice(CONTEXT INOUT MatrixC dq[OWN_SUMS], INOUT MatrixC dk[OWN_SUMS], INOUT MatrixC dk_written[OWN_SUMS],
                           INOUT MatrixC pairs[OWN_PAIRS]) {
    EACH(n, SLICE / TILE) {
        const int tokens = STAGED_TOKEN(0, OWN_TILE * TILE) + n * TILE_QUADS;
        MatrixA a[3];
        MatrixB b;
        EACH(kind, 3) LOAD_A(a[kind], stage, tokens + kind * SLICE_QUADS, TOKEN_PITCH);
        EACH(d, OWN_TILES) {
            LOAD_B(b, stage, STAGED_STATE(FORWARD, n * TILE) + OWN_QUAD(d), WIDE_PITCH);
            dq[d] = matrix_mad(a[OF_DO], b, dq[d]);
            dk[d] = matrix_mad(a[OF_DW], b, dk[d]);
            LOAD_B(b, stage, STAGED_STATE(REVERSE, n * TILE) + OWN_QUAD(d), WIDE_PITCH);
            dk_written[d] = matrix_mad(a[OF_R], b, dk_written[d]);
        }
        LOAD_A(a[0], stage, tokens + SIDE * SLICE_QUADS, TOKEN_PITCH);
        EACH(j, TILES) {
            LOAD_B_T(b, stage, STAGED_TOKEN(OF_R, j * TILE) + n * TILE_QUADS, TOKEN_PITCH);
            pairs[j] = matrix_mad(a[0], b, pairs[j]);
        }
    }
}

// Turns those products into dP or dA, times the mantissas of both rows. Stores dbeta, and raises `peaks`.
INLINE void weigh_pairs(CONTEXT Span span, int unit, Powers common_powers, INOUT MatrixC pairs[OWN_PAIRS]) {
    const float power = common_powers.residual * (SIDE == OF_DP ? p.scale * common_powers.output_gradient : common_powers.written_gradient);
    float of_row[ELEMENTS], diagonal[ELEMENTS], size = 0.0f;
    EACH_ROW {
        const float strength = strengths[OWN_TOKEN(e)];
        of_row[e] = MANTISSA(SIDE, OWN_TOKEN(e)) * (SIDE == OF_DP ? power : -strength * power);
        diagonal[e] = 0.0f;
    }
    EACH(tile, TILES) EACH_ELEMENT {
        const int i = OWN_TOKEN(e), j = tile * TILE + LANE_COLUMN + ELEMENT_COLUMN(e);
        const float product = ELEMENT(pairs[tile], e), of_column = strengths[j] * MANTISSA(KEYS, j);
        const float pair = product * of_row[ROW_SLOT(e)] * of_column * decay_between(gate_sums[i], gate_sums[j]);
        const float kept = j + SIDE <= i ? pair : 0.0f;
        diagonal[ROW_SLOT(e)] = i == j ? product : diagonal[ROW_SLOT(e)];
        ELEMENT(pairs[tile], e) = kept;
        size = fmax(size, fabs(kept));
    }
    EACH_ROW {
        const float product = row_sum(diagonal[e]);
        if (SIDE == OF_DA && LEADS_ROW && OWN_TOKEN(e) < span.count) ST(d_beta, TOKEN_HEAD(span, OWN_TOKEN(e), unit), product * power);
    }
    const uint peak = subgroup_largest(size_bits(size));
    if (LANE_ID == 0) RAISE(peaks[SIDE], peak);
}

INLINE float2 pair_scaling(CONTEXT int kind) { return power_scaling(as_float(peaks[kind]), OPERAND_EXPONENT); }

INLINE void stage_pairs(CONTEXT MatrixC pairs[OWN_PAIRS]) {
    const float multiplier = pair_scaling(PASS SIDE).x;
    EACH(back, TILES) {
        const int j = TILES - 1 - back;
        MatrixC scaled = pairs[j];
        EACH_ELEMENT ELEMENT(scaled, e) *= multiplier;
        EACH_ELEMENT {
            const uint word = matrix_pair(scaled, e);
            if (LEADS_PAIR(e)) TILE_WORD(STAGED_PAIRS(OWN_PAIR(j)), PAIR_PITCH, e) = word;
        }
    }
}

// Completes the terms through S and dS, and adds the two of dk. Fills `gate_terms` with their products with q and k.
INLINE void weigh_state_terms(CONTEXT Powers common_powers, INOUT MatrixC dq[OWN_SUMS], INOUT MatrixC dk[OWN_SUMS], MatrixC dk_written[OWN_SUMS]) {
    float4 multipliers[ELEMENTS], products[ELEMENTS];  // for dq, dk and dk_written
    EACH_ROW {
        const float2 own = gate_sums[OWN_TOKEN(e)];
        const float a = decay_between(own, make2(0.0f, 0.0f)), b = decay_between(gate_sums[CHUNK - 1], own);
        const float strength = strengths[OWN_TOKEN(e)];
        multipliers[e] = make4(a * (p.scale * common_powers.output_gradient * common_powers.state),
                               -a * (strength * common_powers.written_gradient * common_powers.state),
                               b * (strength * common_powers.residual * common_powers.state_gradient), 0.0f);
        products[e] = splat4(0.0f);
    }
    EACH(d, OWN_TILES) {
        float query[OF_TILE], key[OF_TILE];
        load_row_tile(PASS QUERIES, d, query);
        load_row_tile(PASS KEYS, d, key);
        EACH_ELEMENT {
            const float4 terms = make4(ELEMENT(dq[d], e), ELEMENT(dk[d], e), ELEMENT(dk_written[d], e), 0.0f) * multipliers[ROW_SLOT(e)];
            products[ROW_SLOT(e)] += terms * make4(query[e], key[e], key[e], 0.0f);
            ELEMENT(dq[d], e) = terms.x;
            ELEMENT(dk[d], e) = terms.y + terms.z;
        }
    }
    EACH_ROW {
        const int i = OWN_TOKEN(e);
        const float of_query = MANTISSA(QUERIES, i) * common_powers.query, of_key = MANTISSA(KEYS, i) * common_powers.key;
        const float read = row_sum(products[e].x * of_query + products[e].y * of_key), written = row_sum(products[e].z * of_key);
        if (LEADS_ROW) {
            gate_terms[SIDE * CHUNK + i] = read;
            gate_terms[(2 + SIDE) * CHUNK + i] = written;
        }
    }
}

// The pairs' terms of the gates: dP[i,j] q_i . k_j or dA[i,j] k_i . k_j, summed by rows and by columns.
INLINE void add_pair_terms(CONTEXT Powers common_powers, MatrixC pairs[OWN_PAIRS]) {
    const float of_row = SIDE == OF_DP ? common_powers.query : common_powers.key;
    MatrixC products[TILES];
    EACH(j, TILES) products[j] = matrix_fill(0.0f);
    EACH(d, K / TILE) {
        MatrixA a;
        MatrixB b;
        LOAD_A(a, stage, STAGED_ROW(SIDE, OWN_TILE * TILE) + d * TILE_QUADS, WIDE_PITCH);
        EACH(j, TILES) {
            LOAD_B_T(b, stage, STAGED_ROW(KEYS, j * TILE) + d * TILE_QUADS, WIDE_PITCH);
            products[j] = matrix_mad(a, b, products[j]);
        }
    }
    float by_row[ELEMENTS], by_column[ELEMENTS];
    EACH_ELEMENT by_row[e] = 0.0f;
    EACH(back, TILES) {
        const int j = TILES - 1 - back;
        EACH_ELEMENT by_column[e] = 0.0f;
        EACH_ELEMENT {
            const float term = ELEMENT(products[j], e) * (of_row * common_powers.key) * ELEMENT(pairs[j], e);
            // Pairs above the diagonal are 0 already.
            const bool is_decayed = j != OWN_TILE || LANE_COLUMN + ELEMENT_COLUMN(e) < LANE_ROW + ELEMENT_ROW(e);
            const float decayed_term = is_decayed ? term : 0.0f;
            by_row[ROW_SLOT(e)] += decayed_term;
            by_column[COLUMN_SLOT(e)] += decayed_term;
        }
        EACH_ELEMENT if (COLUMN_SLOT(e) == e) {
            const float sum = column_sum(by_column[e]);
            if (LEADS_COLUMN) column_terms[OWN_PAIR(j) * TILE + LANE_COLUMN + ELEMENT_COLUMN(e)] = sum;
        }
    }
    EACH_ROW {
        const float sum = row_sum(by_row[e]);
        if (LEADS_ROW) gate_terms[SIDE * CHUNK + OWN_TOKEN(e)] += sum;
    }
}

// Adds the product of a tile of pairs with tile j of q or k.
INLINE void add_rows(CONTEXT MatrixA pairs, int which, int j, INOUT MatrixC sums[OWN_SUMS]) {
    EACH(d, OWN_TILES) {
        MatrixB b;
        LOAD_B(b, stage, STAGED_ROW(which, j * TILE) + OWN_QUAD(d), WIDE_PITCH);
        sums[d] = matrix_mad(pairs, b, sums[d]);
    }
}

// Adds dP k to dq, or dP^T q or (dA + dA^T) k to dk. `of` says whose gradient `sums` is, and `by` what is multiplied.
INLINE void add_through_pairs(CONTEXT Powers common_powers, int of, int by, INOUT MatrixC sums[OWN_SUMS]) {
    const int kind = of == KEYS && by == KEYS ? OF_DA : OF_DP;
    MatrixC added[OWN_SUMS];
    EACH(d, OWN_TILES) added[d] = matrix_fill(0.0f);
    MatrixA a;
    if (by == KEYS) NO_UNROLL for (int j = 0; j <= OWN_TILE; j++) {
        LOAD_A(a, stage, STAGED_PAIRS(PAIR_TILE(kind, OWN_TILE, j)), PAIR_PITCH);
        add_rows(PASS a, by, j, added);
    }
    if (of == KEYS) NO_UNROLL for (int j = OWN_TILE; j < TILES; j++) {
        LOAD_A_T(a, stage, STAGED_PAIRS(PAIR_TILE(kind, j, OWN_TILE)), PAIR_PITCH);
        add_rows(PASS a, by, j, added);
    }
    const float power = pair_scaling(PASS kind).y * (by == KEYS ? common_powers.key : common_powers.query);
    float multipliers[ELEMENTS];
    EACH_ROW multipliers[e] = power * fast_recip(MANTISSA(of, OWN_TOKEN(e)));
    EACH(d, OWN_TILES) EACH_ELEMENT ELEMENT(sums[d], e) = fma(ELEMENT(added[d], e), multipliers[ROW_SLOT(e)], ELEMENT(sums[d], e));
}

// Adds the earlier value heads' sums, and keeps the result for the later ones.
INLINE void add_heads(CONTEXT int key_unit, int which, INOUT MatrixC sums[OWN_SUMS]) {
    EACH(d, OWN_TILES) EACH(n, ELEMENTS / 4) {
        const int at = ROW_AT(key_unit, which, 0) + 4 * ((d * (ELEMENTS / 4) + n) * GROUP + LOCAL_ID);
        float4 sum = make4(ELEMENT(sums[d], 4 * n), ELEMENT(sums[d], 4 * n + 1), ELEMENT(sums[d], 4 * n + 2), ELEMENT(sums[d], 4 * n + 3));
        if (p.head > 0) sum += LD4(partial, at);
        if (p.head < p.sharing - 1) ST4(partial, at, sum);
        EACH(l, 4) ELEMENT(sums[d], 4 * n + l) = part4(sum, l);
    }
}

INLINE void measure_along(CONTEXT int which, MatrixC sums[OWN_SUMS]) {
    float products[ELEMENTS];
    EACH_ELEMENT products[e] = 0.0f;
    EACH(d, OWN_TILES) {
        float row[OF_TILE];
        load_row_tile(PASS which, d, row);
        EACH_ELEMENT products[ROW_SLOT(e)] += ELEMENT(sums[d], e) * row[e];
    }
    EACH_ROW {
        const float sum = row_sum(products[e]);
        if (LEADS_ROW) along[(2 * which + SIDE) * CHUNK + OWN_TOKEN(e)] = sum;
    }
}

// Puts a row's gradient in its place. The norm takes away the part that lies along the row.
INLINE void stage_gradient(CONTEXT int key_unit, int which, int type, float power, MatrixC sums[OWN_SUMS]) {
    float2 of_row[ELEMENTS];  // the multipliers of the row and of the result
    if (NORM != 0) EACH_ROW {
        const int i = OWN_TOKEN(e);
        const float factor = MANTISSA(which, i) * power, product = along[2 * which * CHUNK + i] + along[(2 * which + 1) * CHUNK + i];
        of_row[e] = make2(-product * factor * factor, LD(factors, FACTORS_AT(key_unit, which, i) + 1));
    }
    EACH(d, OWN_TILES) {
        float x[OF_TILE];
        if (NORM != 0) load_row_tile(PASS which, d, x);
        EACH_ELEMENT {
            const float sum = ELEMENT(sums[d], e);
            x[e] = NORM != 0 ? fma(x[e], of_row[ROW_SLOT(e)].x, sum) * of_row[ROW_SLOT(e)].y : sum;
        }
        EACH_ELEMENT {
            const float right = PAIR_BIT < ELEMENTS ? x[(e | PAIR_BIT) % ELEMENTS] : shuffle_xor(x[e], PAIR_BIT / ELEMENTS);
            if (LEADS_PAIR(e)) ROW_WORD(which, d, e) = pack2(type, x[e], right);
        }
    }
}

INLINE void store_gradients(CONTEXT Span span, int key_unit) {
    EACH(n, ROUNDS(CHUNK * KEY_QUADS)) {
        const int i = n * GROUP + LOCAL_ID, t = i / KEY_QUADS, at = TOKEN_KEY_HEAD(span, t, key_unit) * K + i % KEY_QUADS * 8;
        if (t < span.count) {
            STW4(d_q, at, stage[STAGED_ROW(QUERIES, t) + i % KEY_QUADS]);
            STW4(d_k, at, stage[STAGED_ROW(KEYS, t) + i % KEY_QUADS]);
        }
    }
}

// Leaves each token's two terms in the first side's places.
INLINE void join_gate_terms(CONTEXT int t) {
    float sum = gate_terms[t] + gate_terms[CHUNK + t];
    EACH(kind, 2) EACH(i, TILES) {
        const float term = column_terms[PAIR_TILE(kind, i, min(t / TILE, i)) * TILE + t % TILE];
        sum -= t / TILE <= i ? term : 0.0f;
    }
    gate_terms[t] = sum;
    gate_terms[2 * CHUNK + t] += gate_terms[3 * CHUNK + t];
}

// Adjacent invocations share a token's sum.
#define GATE_LANES (GROUP / CHUNK)
INLINE void store_gate_gradients(CONTEXT Span span, int unit, Powers common_powers) {
    const int t = LOCAL_ID / GATE_LANES;
    const float gate = LD(gates, GATES_AT(unit, t) + 3);
    float sum = 0.0f, of_states = 0.0f;
    EACH(n, CHUNK / GATE_LANES) {
        const int other = n * GATE_LANES + LOCAL_ID % GATE_LANES;
        sum += gate_terms[(other >= t ? 0 : 2 * CHUNK) + other];
    }
    UNROLL for (int mask = 1; mask < GATE_LANES; mask *= 2) sum += shuffle_xor(sum, mask);
    EACH(n, GROUP / SUBGROUP) of_states += state_terms[n];
    sum += of_states * common_powers.state * common_powers.state_gradient * decay_between(gate_sums[CHUNK - 1], make2(0.0f, 0.0f));
    // The pairs on either side of a closed gate cancel only up to rounding.
    const bool is_closed = as_uint(gate) == as_uint(LOWEST_GATE) && is_finite(sum);
    if (LOCAL_ID % GATE_LANES == 0 && t < span.count) ST(d_g, TOKEN_HEAD(span, t, unit), is_closed ? 0.0f : sum);
}

KERNEL {
    const int key_unit = GROUP_ID, unit = key_unit * p.sharing + p.head;
    const Span span = load_span(PASS key_unit / p.key_heads);
    const bool is_last = !HAS(partial) || p.head == p.sharing - 1;
    uint4 held[HELD];
    float held_powers[SLICE_LOADS], of_states = 0.0f;
    fetch_slice(PASS span, unit, 0, held, held_powers);
    const Powers common_powers = share_tokens(PASS key_unit, unit);
    MatrixC dq[OWN_SUMS], dk[OWN_SUMS], dk_written[OWN_SUMS], pairs[OWN_PAIRS];
    EACH(d, OWN_TILES) dq[d] = dk[d] = dk_written[d] = matrix_fill(0.0f);
    EACH(j, TILES) pairs[j] = matrix_fill(0.0f);

    NO_UNROLL for (int first = 0; first < V; first += SLICE) {
        BARRIER();
        of_states += stage_slice(PASS span, unit, first, common_powers, held, held_powers);
        BARRIER();
        if (first + SLICE < V) fetch_slice(PASS span, unit, first + SLICE, held, held_powers);
        else fetch_rows(PASS key_unit, held);
        multiply_slice(PASS dq, dk, dk_written, pairs);
    }
    weigh_pairs(PASS span, unit, common_powers, pairs);
    of_states = column_sum(row_sum(of_states));
    if (LANE_ID == 0) state_terms[SUBGROUP_ID] = of_states;
    BARRIER();
    stage_rows(PASS held);
    stage_pairs(PASS pairs);
    BARRIER();

    weigh_state_terms(PASS common_powers, dq, dk, dk_written);
    if (HAS(d_g)) add_pair_terms(PASS common_powers, pairs);
    add_through_pairs(PASS common_powers, QUERIES, KEYS, dq);
    add_through_pairs(PASS common_powers, KEYS, QUERIES, dk);
    add_through_pairs(PASS common_powers, KEYS, KEYS, dk);
    if (HAS(partial)) {
        add_heads(PASS key_unit, QUERIES, dq);
        add_heads(PASS key_unit, KEYS, dk);
    }
    if (is_last && NORM != 0) {
        measure_along(PASS QUERIES, dq);
        measure_along(PASS KEYS, dk);
    }
    BARRIER();

    if (HAS(d_g) && LOCAL_ID < CHUNK) join_gate_terms(PASS LOCAL_ID);
    if (is_last) {
        stage_gradient(PASS key_unit, QUERIES, d_q_type, common_powers.query, dq);
        stage_gradient(PASS key_unit, KEYS, d_k_type, common_powers.key, dk);
    }
    BARRIER();
    if (is_last) store_gradients(PASS span, key_unit);
    if (HAS(d_g)) store_gate_gradients(PASS span, unit, common_powers);
}
