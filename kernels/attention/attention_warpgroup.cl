// Takes keys into running softmaxes with Hopper's asynchronous products: S = Q K^T, P = exp(S - top),
// acc += P V. attention.h gives the buffers. q, the keys and the values are of one 16-bit type, D and DV
// are multiples of 64, and there is no mask and no cap.
//
// A work-group owns ROWS rows, and each warpgroup 64 of them, whose sums stay in registers. A lane has
// two rows. `stage` holds each warpgroup's queries, and in the end its output; and behind those two pages
// of keys and values, of which one is loaded while the other is used. The matrix units stay busy because
// other warpgroups multiply while one works out its weights. `segment_starts` has the segments' addresses.

#define KEYS PAGE
#include "key_blocks.h"
#include "page_runs.h"
#include "wgmma.h"

#define OWN_QUADS (8 * (D > DV ? D : DV))  // of a warpgroup's queries or output
#define ROW_QUAD(r, i) (FIRST_PANEL + to_uint(r) / 64 * OWN_QUADS + IN_PANELS((r) & 63, i))
#define KEYS_AT(turn) (FIRST_PANEL + ROWS / 64 * OWN_QUADS + ((turn) & 1) * 8 * (D + DV))
#define VALUES_AT(turn) (KEYS_AT(turn) + 8 * D)

// A lane's element e lies in this one of its rows, and in this column.
#define SIDE(e) ((e) / 2 % 2)
#define OWN_ROW(side) (SUBGROUP_ID * 16 + LANE_ID / 4 + 8 * (side))
#define COLUMN(e) (LANE_ID % 4 * 2 + (e) / 4 * 8 + (e) % 2)

// Where a multiprocessor holds only one group, nothing else hides the time that it takes to start the loads.
#define LOADS_FIRST (DV <= 128)

// As in attention_matrix.cl: `top` lags by up to 2^SLACK, and float16 weights carry a factor 2^LIFT.
#define SLACK 8.0f
#define LIFT (q_type == TYPE_F16 ? 7 : 0)

// A lane's part of its rows' softmaxes. `top` is a bare product, without the scale.
typedef struct {
    float acc[DV / 2], top[2], total[2];
} Sums;

// Of every panel, an invocation copies one quad of a row and of the row 32 further. Those outside `first` to `end` become zeros.
INLINE void copy_rows(CONTEXT int at, __global const uint* words, int width, int first, int end) {
    const uint row = to_uint(LOCAL_ID) / 8, quad = to_uint(LOCAL_ID) % 8, pitch = width / 2 * (IN_PLACE != 0 ? p.kv_heads : 1);
    EACH(lower, 2) {
        const int own_row = row + 32 * lower;
        __global const uint* source = words + (own_row * pitch + 4 * quad);
        EACH(panel, width / 64)
            START_COPY(at + IN_PANELS(row, quad) + (panel * PANEL_QUADS + 256 * lower), source + 32 * panel, own_row >= first && own_row < end);
    }
}

// Starts to load a page. Values that are out of sight may be NaN, and IN_PLACE there may be nothing past the last key.
INLINE void load_page(CONTEXT Tile t, int turn, int block, int page) {
    __global const uint* keys = (__global const uint*)as_ulong(segment_starts[IN_PLACE != 0 ? 0 : page & 7]);
    __global const uint* values = IN_PLACE != 0 ? (__global const uint*)as_ulong(segment_starts[1]) : keys;
    const int first = t.first_key - block * PAGE, end = t.end_key - block * PAGE;
    copy_rows(PASS KEYS_AT(turn), keys + key_at(PASS t, page, 0), D, 0, IN_PLACE != 0 ? end : PAGE);
    copy_rows(PASS VALUES_AT(turn), values + value_at(PASS t, page, 0), DV, first, end);
}

// The exponent's factor has to be positive, so the scale's sign goes into the queries.
INLINE void load_queries(CONTEXT_ONLY) {
    FOR_RUNS(ROWS, D / 8) START_COPY(ROW_QUAD(row, index), ADDRESS(q, LISTED_ROW(row) * D + 8 * index), true);
    if (p.scale > 0.0f) return;
    AWAIT_COPIES();
    FOR_RUNS(ROWS, D / 8) EACH(word, 4) {
        const float2 pair = unpack2(q_type, QUAD_WORD(stage, ROW_QUAD(row, index), word)) * (p.scale < 0.0f ? -1.0f : 0.0f);
        QUAD_WORD(stage, ROW_QUAD(row, index), word) = pack_words(q_type, pair.x, pair.y);
    }
}

INLINE void load_sums(CONTEXT Tile t, Sums* sums) {
    EACH(e, DV / 2) sums->acc[e] = 0.0f;
    EACH(side, 2) {
        const float4 stats = load_stats(PASS t, OWN_ROW(side));
        sums->top[side] = stats.z;
        sums->total[side] = LANE_ID % 4 == 0 ? stats.y * (1 << LIFT) : 0.0f;
        if (p.resume) {
            __global const float* held = (__global const float*)ADDRESS(partial, partial_at(PASS LISTED_ROW(OWN_ROW(side)), t.split));
            EACH(e, DV / 2) if (SIDE(e) == side) sums->acc[e] = held[COLUMN(e)] * (1 << LIFT);
        }
    }
}

// For a page of which some row may not see all. The whole group makes the call.
INLINE void hide_unseen(CONTEXT Tile t, float* scores, int turn, int start) {
    EACH(side, 2) {
        const int2 sight = as_int2(row_list[OWN_ROW(side)].xy) - start - COLUMN(0);
        EACH(e, PAGE / 2) if (SIDE(e) == side && (e / 4 * 8 + e % 2 < sight.x || e / 4 * 8 + e % 2 >= sight.y)) scores[e] = HIDDEN;
    }
#define VALUE_RUN(row, index) (VALUES_AT(turn) + IN_PANELS(row, index))
    DROP_VALUES(q_type, start, VALUE_RUN)
    PUBLISH_STORES();
    BARRIER();
}

// Turns a page's scores into pairs of weights.
INLINE void weigh(CONTEXT Sums* sums, float* scores, uint* weights, float to_exponent) {
    float peak[2] = {sums->top[0], sums->top[1]};
    EACH(e, PAGE / 2) peak[SIDE(e)] = fmax(peak[SIDE(e)], scores[e]);
    if (any_lane(fmax(peak[0] - sums->top[0], peak[1] - sums->top[1]) * to_exponent > SLACK)) EACH(side, 2) {
        const float risen = quad_max(PASS peak[side]), kept = fast_exp2((sums->top[side] - risen) * to_exponent);
        sums->top[side] = risen;
        sums->total[side] *= kept;
        EACH(e, DV / 2) if (SIDE(e) == side) sums->acc[e] *= kept;
    }
    EACH(pair, PAGE / 4) {
        const float2 power = (make2(scores[2 * pair], scores[2 * pair + 1]) - sums->top[pair % 2]) * to_exponent + (float)LIFT;
        const float first = fast_exp2(power.x), second = fast_exp2(power.y);
        sums->total[pair % 2] += first + second;
        weights[pair] = pack_words(q_type, first, second);
    }
}

INLINE void store_sums(CONTEXT Tile t, const Sums* sums, float unit) {
    const float drop = 1.0f / (1 << LIFT);
    EACH(side, 2) {
        const float top = sums->top[side], total = quad_sum(PASS sums->total[side]) * drop + as_float(spoilt_rows[OWN_ROW(side)]);
        const int r = OWN_ROW(side), at = partial_at(PASS LISTED_ROW(r), t.split);
        const float* acc = sums->acc + 2 * side;
        if (p.direct) {
            const float factor = drop * output_factor(PASS LISTED_ROW(r), top * unit, total);
            EACH(i, DV / 8) QUAD_WORD(stage, ROW_QUAD(r, i), LANE_ID % 4) = pack_words(q_type, acc[4 * i] * factor, acc[4 * i + 1] * factor);
        } else if (r < t.rows) {
            EACH(i, DV / 8) STW2(partial, at + COLUMN(4 * i), as_uint2(make2(acc[4 * i], acc[4 * i + 1]) * drop));
            if (LANE_ID % 4 == 0) ST4(partial, at + PARTIAL_STATS, make4(total == 0.0f ? NO_SCORE : top * unit, total, top, 0.0f));
        }
    }
    BARRIER();
    if (p.direct) FOR_RUNS(ROWS, DV / 8) if (row < t.rows) STW4(result, LISTED_ROW(row) * DV + 8 * index, stage[ROW_QUAD(row, index)]);
}

KERNEL {
    USE_WARPGROUPS();
    const Tile t = find_tile(PASS GROUP_ID);
    if (t.rows == 0) return;
    const float unit = p.scale != 0.0f ? fabs(p.scale) : 1.0f;
    const int first = first_block(PASS t, PAGE), queries_at = ROW_QUAD(subgroup_largest(LOCAL_ID / 128 * 64), 0);
    const int first_page = page_of_block(PASS t, first);
    if (LOCAL_ID < 8) segment_starts[LOCAL_ID] = as_uint2((ulong)segment_of(PASS LOCAL_ID));
    list_rows(PASS t);
    load_queries(PASS_ONLY);
    if (first * PAGE < t.end_key) load_page(PASS t, 0, first, first_page);
    Sums sums;
    load_sums(PASS t, &sums);

    const int clear_from = CLEAR_FROM, clear_until = CLEAR_UNTIL;
    int next_page = page_of_block(PASS t, first + p.splits);
    NO_UNROLL for (int turn = 0, block = first; block * PAGE < t.end_key; turn++, block += p.splits) {
        const int next = block + p.splits;
        float scores[PAGE / 2];
        uint weights[PAGE / 4];
        AWAIT_COPIES();
        BARRIER();
        if (LOADS_FIRST && next * PAGE < t.end_key) load_page(PASS t, turn + 1, next, next_page);
        BEGIN_PRODUCTS();
        EACH(d, D / 16) {
            const int column = d / 4 * PANEL_QUADS + d % 4 * 2;
            multiply_panels(PASS scores, queries_at + column, KEYS_AT(turn) + column, d > 0);
        }
        END_PRODUCTS();
        if (!LOADS_FIRST && next * PAGE < t.end_key) load_page(PASS t, turn + 1, next, next_page);
        next_page = page_of_block(PASS t, next + p.splits);
        AWAIT_PRODUCTS();
        EACH(e, PAGE / 2) PIN(scores[e]);

        if (block * PAGE < clear_from || block * PAGE > clear_until) hide_unseen(PASS t, scores, turn, block * PAGE);
        weigh(PASS &sums, scores, weights, unit * LOG2E);
        EACH(pair, PAGE / 4) PIN_WORD(weights[pair]);
        EACH(e, DV / 2) PIN(sums.acc[e]);
        BEGIN_PRODUCTS();
        EACH(j, PAGE / 16) EACH(panel, DV / 64)
            multiply_words(PASS sums.acc + 32 * panel, weights + 4 * j, VALUES_AT(turn) + panel * PANEL_QUADS + 16 * 8 * j);
        END_PRODUCTS();
        AWAIT_PRODUCTS();
        EACH(e, DV / 2) PIN(sums.acc[e]);
    }
    AWAIT_COPIES();  // of the queries, if there were no keys
    GLOBAL_BARRIER();
    store_sums(PASS t, &sums, unit);
}
