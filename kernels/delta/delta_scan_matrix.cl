// Carries S through the chunks of p.together spans in one launch, on matrix units (formulas in
// solved.h). A work-group owns COLUMNS columns of one head's S.
//
// Everything is transposed, so that each product's result is the next one's A operand:
//   S^T [TILE, K]  ->  r^T, u^T and out^T [TILE, CHUNK]  ->  S^T
// A subgroup owns TILE columns. Each chunk waits for the one before, so where heads are too few to fill
// the device, PARTS = 2 shortens that chain: two subgroups share the columns, each with half of the rows.
// With SPLIT_ROLES, MOVERS more invocations move all the data, beside the phases of those that compute:
//
//                   computing (scan_state.h, scan_solve.h)   moving (scan_feed.h, scan_values.h)
//   first phase     k S, over the own rows                   the next chunk's v is convolved
//   second phase    u and the output                         all loads start
//   third phase     the new S, in registers                  the output goes out, and the next chunk into shared memory
//
// Operands are scaled by a power of two into float16's range, so no size of state overflows. The delta
// rule's sums over tokens cancel when keys are alike, so their operands come as two float16 halves each.

#include "scan_ptx.h"
#include "scan_solve.h"
#include "scan_state.h"

// What an invocation carries from chunk to chunk, but for its arrays. It has no padding, which NVIDIA's compiler
// would carry along byte by byte.
struct Scan {
    uint4 tokens, later_tokens;  // a mover's: `tokens_of` the next chunk, whose window it holds, and of the one after
    int head, key_head, column;  // the group's first column in the head
    int chunk, last_chunk;       // in scratch order
    int done;                    // of the span's tokens
    float skip_weight;
    float power;  // of S
};
#ifndef GLSL
typedef struct Scan Scan;
#endif

// Loads run past the end of the work, where they take the last chunk again.
#define CHUNK_AFTER(count) min(scan.chunk + (count), scan.last_chunk)
#define TILE_COLUMN (scan.column + OWN_COLUMN)
#define QUAD_COLUMN (scan.column + 4 * OWN_QUAD)

// The movers bring in the group's first chunk.
INLINE Scan start_moving(CONTEXT Scan scan, INOUT uint4 window[WINDOW], INOUT float output_factors[OWN_TOKENS], INOUT float4 skipped[OWN_TOKENS]) {
    uint4 held[HELD], first_window[WINDOW];
    uint2 outer[OWN_TOKENS];
    float4 v[OWN_TOKENS];
    const uint4 first_tokens = tokens_of(PASS scan.chunk);
    scan.tokens = tokens_of(PASS CHUNK_AFTER(1));
    scan.later_tokens = tokens_of(PASS CHUNK_AFTER(2));
    fetch_chunk(PASS scan.chunk, scan.head, scan.key_head, held);
    fetch_outer_weights(PASS scan.chunk * p.heads + scan.head, outer);
    fetch_window(PASS first_tokens, scan.head, QUAD_COLUMN, first_window);
    fetch_window(PASS scan.tokens, scan.head, QUAD_COLUMN, window);
    convolve_values(PASS scan.chunk, first_tokens, scan.head, QUAD_COLUMN, first_window, v);
    share_values(PASS QUAD_COLUMN, v, outer, scan.skip_weight, output_factors, skipped);
    share_chunk(PASS held);
    return scan;
}

// Starts the loads of the next chunk, and of the window after that. Returns `tokens_of` the chunk after that again.
INLINE uint4 fetch_next(CONTEXT Scan scan, INOUT uint4 held[HELD], INOUT uint2 outer[OWN_TOKENS], INOUT uint4 later_window[WINDOW]) {
    fetch_chunk(PASS CHUNK_AFTER(1), scan.head, scan.key_head, held);
    fetch_outer_weights(PASS CHUNK_AFTER(1) * p.heads + scan.head, outer);
    fetch_window(PASS scan.later_tokens, scan.head, QUAD_COLUMN, later_window);
    return tokens_of(PASS CHUNK_AFTER(3));
}

INLINE void convolve_next(CONTEXT Scan scan, uint4 window[WINDOW], INOUT float4 v[OWN_TOKENS]) {
    if (IN_THIS_PHASE) convolve_values(PASS CHUNK_AFTER(1), scan.tokens, scan.head, QUAD_COLUMN, window, v);
}

// The computers' first phase. Returns what decay_state does.
INLINE float2 start_chunk(CONTEXT INOUT float s[OF_STATE], float power, INOUT MatrixA operands[STATE_TILES], INOUT MatrixC by_query[TOKEN_TILES],
                          INOUT float r[OF_CHUNK], INOUT float query_factors[OF_CHUNK]) {
    MatrixC by_key[TOKEN_TILES];
    read_state(PASS s, operands, by_key, by_query);
    start_residuals(PASS by_key, power, r, query_factors);
    return decay_state(PASS s, power);
}

INLINE Scan scan_chunk(CONTEXT bool computes, bool moves, Scan scan, Span span, INOUT float s[OF_STATE], INOUT uint4 window[WINDOW],
                       INOUT float output_factors[OWN_TOKENS], INOUT float4 skipped[OWN_TOKENS]) {
    // Everything gets a value first: what a role leaves unset would keep its registers all the way round the loop.
    uint4 held[HELD], later_window[WINDOW], last_tokens = make_uint4(0u, 0u, 0u, 0u);
    uint2 outer[OWN_TOKENS];
    float4 v[OWN_TOKENS], outputs[OWN_TOKENS];
    EACH(n, HELD) held[n] = make_uint4(0u, 0u, 0u, 0u);
    EACH(i, WINDOW) later_window[i] = make_uint4(0u, 0u, 0u, 0u);
    EACH(t, RUN) {
        outer[t] = make_uint2(0u, 0u);
        v[t] = outputs[t] = splat4(0.0f);
    }
    MatrixA operands[STATE_TILES], high[TOKEN_TILES], low[TOKEN_TILES];
    MatrixB early_keys[EARLY_KEYS];
    MatrixC by_query[TOKEN_TILES];
    float r[OF_CHUNK], query_factors[OF_CHUNK], kept = 0.0f;
    float2 decayed = make2(0.0f, 0.0f);
    EACH(d, OWN_TILES) operands[d] = matrix_a_zero();
    EACH(n, EARLY_KEYS) early_keys[n] = matrix_b_zero();
    EACH(i, TILES) {
        high[i] = low[i] = matrix_a_zero();
        by_query[i] = matrix_fill(0.0f);
    }
    EACH_OF_CHUNK AT(r, i) = AT(query_factors, i) = 0.0f;

    // Without an exchange, the first two phases are one.
    if (SPLIT_ROLES == 0) last_tokens = fetch_next(PASS scan, held, outer, later_window);
    if (EXCHANGES) {
        if (computes) decayed = start_chunk(PASS s, scan.power, operands, by_query, r, query_factors);
        else convolve_next(PASS scan, window, v);
        ROLE_BARRIER();
    }

    if (computes) {
        float u[OF_CHUNK], spoilt[OF_TILE];
        if (!EXCHANGES) decayed = start_chunk(PASS s, scan.power, operands, by_query, r, query_factors);
        if (PARTS > 1) EACH(d, OWN_TILES) add_query_products(PASS operands[d], d, by_query);
        const float r_power = complete_residuals(PASS r, query_factors, spoilt);
        const float2 scaling = subgroup_scaling(fmax(decayed.y, bound_of_writes(PASS r, r_power)), STATE_EXPONENT);
        EACH(i, TILES) SPLIT(AT(r, i), high[i], low[i])
        solve(PASS r, high, low, u);
        stage_outputs(PASS high, low, r_power, by_query, query_factors);
        if (HAS(journal)) journal_writes(PASS span, scan.done, scan.head, TILE_COLUMN, u, r_power, spoilt);
        load_early_keys(PASS early_keys);
        // If all of u has faded, the factor may be infinite, and its products must be 0.
        split_writes(PASS u, fmin(r_power * scaling.x, 1e38f) * (1.0f / LIFT), spoilt, high, low);
        kept = decayed.x * scaling.x;
        scan.power = scaling.y;
        if (SPLIT_ROLES == 0) convolve_next(PASS scan, window, v);
    } else {
        last_tokens = fetch_next(PASS scan, held, outer, later_window);
        if (!EXCHANGES) convolve_next(PASS scan, window, v);
        look_ahead(PASS CHUNK_AFTER(3), span.first + scan.done + 4 * CHUNK, span.first + span.count - 1, scan.head, scan.key_head, scan.column);
    }
    if (PARTS > 1) ROLE_BARRIER();

    if (computes && IN_THIS_PHASE) write_state(PASS s, kept, high, low, early_keys);
    if (PARTS == 1) ROLE_BARRIER();
    if (moves) {
        gather_outputs(PASS output_factors, skipped, outputs);
        share_values(PASS QUAD_COLUMN, v, outer, scan.skip_weight, output_factors, skipped);
        share_chunk(PASS held);
        EACH(i, WINDOW) window[i] = later_window[i];
        scan.tokens = scan.later_tokens;
        scan.later_tokens = last_tokens;
    }
    ROLE_BARRIER();
    if (moves) store_outputs(PASS span.first + scan.done, span.count - scan.done, scan.head, QUAD_COLUMN, outputs);
    scan.chunk++;
    scan.done += CHUNK;
    return scan;
}

INLINE void scan_spans(CONTEXT bool computes, bool moves) {
    const int column_groups = CEIL_DIV(V, COLUMNS), first_span = GROUP_ID / column_groups / p.heads * p.together;
    Span span = load_span(PASS first_span);
    if (span.left == 0) return;
    // With two parts no register is to spare for a second span, so p.together is 1.
    const int end_span = first_span + (PARTS > 1 ? 1 : min(p.together, span.left));
    const Span last_span = PARTS > 1 ? span : load_span(PASS end_span - 1);

    Scan scan;
    scan.tokens = scan.later_tokens = make_uint4(0u, 0u, 0u, 0u);
    scan.head = GROUP_ID / column_groups % p.heads;
    scan.key_head = scan.head / (p.heads / p.key_heads);
    scan.column = GROUP_ID % column_groups * COLUMNS;
    scan.chunk = span.chunk;
    scan.last_chunk = last_span.chunk + CEIL_DIV(last_span.count, CHUNK) - 1;
    scan.skip_weight = HAS(skip) ? LD(skip, scan.head) : 0.0f;
    scan.done = 0;
    scan.power = 0.0f;
    uint4 window[WINDOW];
    float output_factors[OWN_TOKENS];
    float4 skipped[OWN_TOKENS];
    share_taps(PASS scan.head, scan.column);
    ROLE_BARRIER();
    if (moves && scan.chunk <= scan.last_chunk) scan = start_moving(PASS scan, window, output_factors, skipped);
    ROLE_BARRIER();

    for (int index = first_span; index < end_span; index++) {
        const Span next_span = PARTS > 1 ? span : load_span(PASS min(index + 1, end_span - 1));
        float s[OF_STATE];
        EACH_OF_STATE AT(s, d) = 0.0f;
        if (computes) scan.power = load_state(PASS span, scan.head, TILE_COLUMN, s);
        scan.done = 0;
        NO_UNROLL while (scan.done < span.count) scan = scan_chunk(PASS computes, moves, scan, span, s, window, output_factors, skipped);
        if (computes) store_state(PASS span, scan.head, TILE_COLUMN, s, scan.power);
        if (moves && span.count > 0) {
            move_conv_state(PASS span, value_channel(PASS scan.head, scan.column), min(COLUMNS, V - scan.column), MOVER, MOVERS);
        }
        span = next_span;
    }
}

KERNEL {
    const bool computes = SUBGROUP_ID < COMPUTERS / SUBGROUP;
    if (SPLIT_ROLES == 0) scan_spans(PASS true, true);
    else if (!LOOP_FOR_EACH_ROLE) scan_spans(PASS computes, !computes);
    else if (computes) scan_spans(PASS true, false);
    else scan_spans(PASS false, true);
}
