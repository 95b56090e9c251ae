// Folds keys into running softmaxes on matrix units: S = Q K^T, P = exp(S - top), acc += P V.
// attention.h gives the buffers. q is of the operand type; keys and values are converted to it.
//
// A work-group owns ROWS rows, and each subgroup ROW_TILES tiles of them, whose queries and sums stay
// in registers. Subgroups beyond the rows only load, which is how a decode keeps the memory busy.
// `stage` holds BUFFERS blocks of KEYS keys and values; the next is loaded while this one is used.
// Before the first block it holds the queries, and after the last the output, STAGED rows at a time.
// With REREADS the queries stay there instead, behind the blocks, which leaves wide heads' sums the registers.

#include "key_blocks.h"
#include "../include/matrix_operand.h"
#include "page_runs.h"
#include "integer_scores.h"

#define K_RUNS (DP / 8)
#define V_RUNS (DVP / 8)
#define K_STRIDE (K_RUNS + 1)
#define V_STRIDE (V_RUNS + 1)
#define VALUES_AT (KEYS * K_STRIDE)
#define BLOCK_QUADS (KEYS * (K_STRIDE + V_STRIDE))
#define QUERIES_AT (REREADS * BUFFERS * BLOCK_QUADS)
#define KEY_TILES (KEYS / TILE)
#define ACC(m, n) acc[(m) * (DVP / TILE) + (n)]
#define EACH_ROW(m, e) EACH(m, ROW_TILES) EACH(e, ELEMENTS) if (ROW_SLOT(e) == e)

// With neither a mask nor a cap, scores stay bare products and the scale joins the exponent's factor.
#define BARE (!HAS(mask) && SOFTCAP == 0)

// A row's `top` follows its maximum only once that is 2^SLACK times heavier, so most blocks rescale
// nothing. float16 weights carry a factor 2^LIFT, which keeps small ones clear of its subnormals.
#define SLACK 8.0f
#define LIFT (OPERAND_TYPE == TYPE_F16 ? 7 : 0)

// Rows that are stored as operands go from the cache to shared memory without touching a register.
#ifdef GLSL
#define COPIES false
#else
#define COPIES (BUFFERS > 1 && IN_PLACE == 0 && K_TYPE == OPERAND_TYPE && V_TYPE == OPERAND_TYPE)
INLINE void start_copy(uint target, uint2 address, int quad) {
    const ulong source = as_ulong(address) + 16u * (uint)LOCAL_ID + 16ul * quad;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}
#endif

// `sources` is a ring of two halves. This fills one with where the AHEAD blocks from turn `turn` on
// lie, so that no load waits for the list of pages: a page, or the addresses of the keys and values.
#define AHEAD 32
INLINE void list_sources(CONTEXT Tile t, int turn, int block) {
    for (int i = LOCAL_ID; i < AHEAD; i += GROUP) {
        const int ahead = block + i * p.splits, page = page_of_block(PASS t, ahead);
        uint4 source = make_uint4(page, 0, 0, 0);
#ifndef GLSL
        __global const uint* segment = segment_of(PASS page);
        const int slot = (ahead & (PAGE / KEYS - 1)) * KEYS;
        if (COPIES) source = as_uint4((ulong2)((ulong)(segment + key_word(PASS page, t.head, slot)),
                                               (ulong)(segment + value_word(PASS page, t.head, slot))));
#endif
        sources[(turn & AHEAD) + i] = source;
    }
}

INLINE uint4 operand_quad(float4 low, float4 high) {
    return make_uint4(pack_operands(low.x, low.y), pack_operands(low.z, low.w), pack_operands(high.x, high.y),
                      pack_operands(high.z, high.w));
}

#define KEY_OPERANDS(run) (K_TYPE == OPERAND_TYPE ? run.low : operand_quad(key4(run, key_runs[0], 0), key4(run, key_runs[0], 1)))
#define VALUE_OPERANDS(run) (V_TYPE == OPERAND_TYPE ? run.low : operand_quad(value4(run, 0), value4(run, 1)))

#define LOAD_KEYS(segment) FOR_RUNS(KEYS, K_RUNS) { LOAD_KEY_RUN(key_runs[i], segment, page, slot + row, index) }
#define LOAD_VALUES(segment) FOR_RUNS(KEYS, V_RUNS) { LOAD_VALUE_RUN(value_runs[i], segment, page, slot + row, index) }
#define LOAD_KEYS_AND_VALUES(segment) LOAD_KEYS(segment) LOAD_VALUES(segment)

// Where each of this lane's elements of a row's first tile lies in `partial`.
#define LIST_PLACES(first)                                                                                  \
    int places[ROW_TILES][ELEMENTS];                                                                        \
    EACH(m, ROW_TILES) EACH(e, ELEMENTS)                                                                    \
        places[m][e] = partial_at(PASS LISTED_ROW((first) + m * TILE + matrix_row(e)), t.split) + matrix_column(e);
#define IS_STORED(m, e) (first_row + (m) * TILE + matrix_row(e) < t.rows)

KERNEL {
    const Tile t = find_tile(PASS GROUP_ID);
    if (t.rows == 0) return;
    const int first = first_block(PASS t, KEYS);
    list_rows(PASS t);
    const int first_row = SUBGROUP_ID * ROW_TILES * TILE;
    const bool computes = first_row < t.rows;

    // The exponent's factor has to be positive, so the scale's sign goes into the queries.
    const float flip = !BARE || p.scale > 0.0f ? 1.0f : p.scale < 0.0f ? -1.0f : 0.0f;
    const float unit = BARE && p.scale != 0.0f ? fabs(p.scale) : 1.0f;
    const float to_exponent = unit * LOG2E;
    if (IN_PLACE == 0) list_sources(PASS t, 0, first);
    MatrixA queries[ROW_TILES][DP / TILE];
    const int own_row = computes ? first_row : 0, staged_row = own_row & (STAGED - 1);
    EACH(round, ROWS / STAGED) {
        if (round > 0) BARRIER();
        FOR_RUNS(STAGED, K_RUNS) {
            const int r = round * STAGED + row;
            if (INTEGERS) stage_query_codes(PASS row * K_STRIDE, index, r, flip);
            else stage[QUERIES_AT + row * K_STRIDE + index] =
                operand_quad(listed_query4(PASS r, 8 * index) * flip, listed_query4(PASS r, 8 * index + 4) * flip);
        }
        BARRIER();
        if (REREADS == 0 && (round == 0 || own_row >= round * STAGED)) EACH(m, ROW_TILES) EACH(d, DP / TILE / (INTEGERS ? 2 : 1))
            LOAD_A(queries[m][d], stage, (staged_row + m * TILE) * K_STRIDE + d * TILE_QUADS, K_STRIDE);
    }

#ifndef GLSL
    float4 query_scales[ROW_TILES];
    if (INTEGERS) EACH(m, ROW_TILES) query_scales[m] = scales_of_queries(PASS queries[m], own_row + m * TILE);
#endif

    MatrixC acc[ROW_TILES * (DVP / TILE)];
    float top[ROW_TILES][ELEMENTS], total[ROW_TILES][ELEMENTS];  // by row slot; total is this lane's part
    EACH(n, ROW_TILES * (DVP / TILE)) acc[n] = matrix_fill(0.0f);
    EACH(m, ROW_TILES) EACH(e, ELEMENTS) {
        const float4 stats = load_stats(PASS t, own_row + m * TILE + matrix_row(e));
        top[m][e] = stats.z;
        total[m][e] = matrix_column(e) == 0 ? stats.y * to_float(1 << LIFT) : 0.0f;
    }
    if (p.resume != 0) {
        LIST_PLACES(own_row)
        EACH(m, ROW_TILES) EACH(n, DVP / TILE) EACH(e, ELEMENTS)
            ELEMENT(ACC(m, n), e) = LD(partial, places[m][e] + n * TILE) * to_float(1 << LIFT);
    }
    BARRIER();

    const int clear_from = CLEAR_FROM, clear_until = CLEAR_UNTIL;
    // Each turn starts to load block `next`, folds in the one before it, and then stores the first.
    NO_UNROLL for (int turn = 0, next = first;; turn++, next += p.splits) {
        const int arriving = (turn & (BUFFERS - 1)) * BLOCK_QUADS, held = (BUFFERS - 1) * BLOCK_QUADS - arriving;
#define VALUE_RUN(row, index) (arriving + VALUES_AT + (row) * V_STRIDE + (index))
        const int slot = (next & (PAGE / KEYS - 1)) * KEYS;
        const bool more = next * KEYS < t.end_key;
        Run key_runs[RUNS_EACH(KEYS, K_RUNS)], value_runs[RUNS_EACH(KEYS, V_RUNS)];
        if (more) {
            const uint4 source = sources[turn & (2 * AHEAD - 1)];
            const int page = IN_PLACE != 0 ? page_at(PASS t, next / (PAGE / KEYS)) : to_int(source.x);
            if (IN_PLACE != 0) { FROM_PAGE(page, LOAD_KEYS) FROM_VALUES(page, LOAD_VALUES) }
            else if (!COPIES) { FROM_PAGE(page, LOAD_KEYS_AND_VALUES) }
#ifndef GLSL
            if (COPIES) {
                FOR_RUNS(KEYS, K_RUNS)
                    start_copy(SHARED_ADDRESS(stage, arriving + row * K_STRIDE + index), source.xy, i * (GROUP / K_RUNS * K_RUNS));
                FOR_RUNS(KEYS, V_RUNS)
                    start_copy(SHARED_ADDRESS(stage, VALUE_RUN(row, index)), source.zw, i * (GROUP / V_RUNS * V_RUNS));
            }
#endif
        }

        if (turn != 0 && computes) {
            const int start = (next - p.splits) * KEYS;
            const bool edge = start < clear_from || start > clear_until;
            MatrixB b;
            MatrixC scores[ROW_TILES][KEY_TILES];
            EACH(m, ROW_TILES) EACH(j, KEY_TILES) scores[m][j] = matrix_fill(0.0f);
#ifndef GLSL
            if (INTEGERS) EACH(m, ROW_TILES) {
                const float2 by_centre = centre_products(PASS queries[m], held, K_STRIDE);
                EACH(j, KEY_TILES) scores[m][j] = integer_scores(PASS queries[m], query_scales[m], by_centre, held + j * TILE * K_STRIDE, K_STRIDE);
            }
#endif
            EACH(d, REREADS != 0 || INTEGERS ? 0 : DP / TILE) EACH(j, KEY_TILES) {
                LOAD_B_T(b, stage, held + j * TILE * K_STRIDE + d * TILE_QUADS, K_STRIDE);
                EACH(m, ROW_TILES) scores[m][j] = matrix_mad(queries[m][d], b, scores[m][j]);
            }
            if (REREADS != 0) NO_UNROLL for (int d = 0; d < DP / TILE; d++) EACH(m, ROW_TILES) {
                MatrixA a;
                LOAD_A(a, stage, QUERIES_AT + (first_row + m * TILE) * K_STRIDE + d * TILE_QUADS, K_STRIDE);
                EACH(j, KEY_TILES) {
                    LOAD_B_T(b, stage, held + j * TILE * K_STRIDE + d * TILE_QUADS, K_STRIDE);
                    scores[m][j] = matrix_mad(a, b, scores[m][j]);
                }
            }
            if (!BARE || edge) EACH(m, ROW_TILES) EACH(j, KEY_TILES) EACH(e, ELEMENTS) {
                const float product = ELEMENT(scores[m][j], e);
                const float bias = bias_of(PASS t, first_row + m * TILE + matrix_row(e), start + j * TILE + matrix_column(e));
                ELEMENT(scores[m][j], e) = biased(BARE ? product : scaled(PASS product), bias);
            }

            float peak[ROW_TILES][ELEMENTS];
            float rise = 0.0f;
            EACH_ROW(m, e) peak[m][e] = top[m][e];
            EACH(m, ROW_TILES) EACH(j, KEY_TILES) EACH(e, ELEMENTS)
                peak[m][ROW_SLOT(e)] = fmax(peak[m][ROW_SLOT(e)], ELEMENT(scores[m][j], e));
            EACH_ROW(m, e) rise = fmax(rise, peak[m][e] - top[m][e]);
            if (any_lane(rise * to_exponent > SLACK)) {
                float kept[ROW_TILES][ELEMENTS];
                EACH_ROW(m, e) {
                    const float risen = row_max(peak[m][e]);
                    kept[m][e] = fast_exp2((top[m][e] - risen) * to_exponent);
                    top[m][e] = risen;
                    total[m][e] *= kept[m][e];
                }
                EACH(m, ROW_TILES) EACH(n, DVP / TILE) EACH(e, ELEMENTS) ELEMENT(ACC(m, n), e) *= kept[m][ROW_SLOT(e)];
            }

            EACH(j, KEY_TILES) {
                MatrixA weights[ROW_TILES];
                EACH(m, ROW_TILES) {
                    EACH(e, ELEMENTS) {
                        PRECISE const float below = ELEMENT(scores[m][j], e) - top[m][ROW_SLOT(e)];
                        const float weight = fast_exp2(fma(below, to_exponent, to_float(LIFT)));
                        total[m][ROW_SLOT(e)] += weight;
                        ELEMENT(scores[m][j], e) = weight;
                    }
                    weights[m] = matrix_operand(PASS scores[m][j]);
                }
                EACH(n, DVP / TILE) {
                    LOAD_B(b, stage, held + VALUES_AT + j * TILE * V_STRIDE + n * TILE_QUADS, V_STRIDE);
                    EACH(m, ROW_TILES) ACC(m, n) = matrix_mad(weights[m], b, ACC(m, n));
                }
            }
        }
        if (!more) break;
        if (BUFFERS == 1) BARRIER();

        if (!COPIES) {
            FOR_RUNS(KEYS, K_RUNS) {
                if (INTEGERS) stage_key_codes(PASS arriving + row * K_STRIDE, index, key_runs[i], (row & 1) == 0 ? key_runs[0].high.xy : key_runs[0].high.zw);
                else stage[arriving + row * K_STRIDE + index] = KEY_OPERANDS(key_runs[i]);
            }
            FOR_RUNS(KEYS, V_RUNS) stage[VALUE_RUN(row, index)] = VALUE_OPERANDS(value_runs[i]);
        }
#ifndef GLSL
        if (COPIES) asm volatile("cp.async.wait_all;" ::: "memory");
#endif
        if (HAS(mask) || next * KEYS < clear_from || next * KEYS > clear_until) {
            bool are_sound = true;
            FOR_RUNS(KEYS, V_RUNS) are_sound = halves_are_finite(OPERAND_TYPE, stage[VALUE_RUN(row, index)]) && are_sound;
            if (!are_sound) DROP_VALUES(OPERAND_TYPE, next * KEYS, VALUE_RUN)
        }
        if (IN_PLACE == 0 && (turn & (AHEAD - 1)) == AHEAD - 1) list_sources(PASS t, turn + 1, next + p.splits);
        BARRIER();
    }

    GLOBAL_BARRIER();
    const float drop = 1.0f / to_float(1 << LIFT);
    EACH_ROW(m, e) total[m][e] = row_sum(total[m][e]) * drop + as_float(spoilt_rows[own_row + m * TILE + matrix_row(e)]);
    if (p.direct == 0) {
        LIST_PLACES(own_row)
        EACH(m, ROW_TILES) EACH(e, ELEMENTS) {
            const float own_top = top[m][ROW_SLOT(e)], own_total = total[m][ROW_SLOT(e)];
            // Dividing by `unit` would not give back exactly the top that a later launch must resume from.
            if (IS_STORED(m, e) && matrix_column(e) == 0)
                ST4(partial, places[m][e] + PARTIAL_STATS, make4(own_total == 0.0f ? NO_SCORE : own_top * unit, own_total, own_top, 0.0f));
        }
        EACH(m, ROW_TILES) EACH(n, DVP / TILE) EACH(e, ELEMENTS) {
            const float sum = ELEMENT(ACC(m, n), e) * drop;
            if (IS_STORED(m, e)) ST(partial, places[m][e] + n * TILE, sum);
        }
        return;
    }
    float factor[ROW_TILES][ELEMENTS];
    EACH_ROW(m, e)
        factor[m][e] = drop * output_factor(PASS LISTED_ROW(own_row + m * TILE + matrix_row(e)), top[m][e] * unit, total[m][e]);
    EACH(m, ROW_TILES) EACH(n, DVP / TILE) EACH(e, ELEMENTS) ELEMENT(ACC(m, n), e) *= factor[m][ROW_SLOT(e)];
    // One loop that both rounds and stores is too long for NVIDIA's Vulkan compiler to unroll. It then keeps `acc` in memory.
    uint pairs[ROW_TILES][DVP / TILE][ELEMENTS];
    EACH(m, ROW_TILES) EACH(n, DVP / TILE) EACH(e, ELEMENTS) pairs[m][n][e] = matrix_pair(ACC(m, n), e);
    NO_UNROLL for (int done = 0; done < ROWS; done += STAGED) {
        if (computes && own_row - staged_row == done) EACH(m, ROW_TILES) EACH(e, ELEMENTS) EACH(n, DVP / TILE) {
            PLACE_PAIR(pairs[m][n][e], e, stage, (staged_row + m * TILE) * V_STRIDE + n * TILE_QUADS, V_STRIDE)
        }
        BARRIER();
        FOR_RUNS(STAGED, V_RUNS) if (done + row < t.rows) {
            const uint4 quad = stage[row * V_STRIDE + index];
            const int place = LISTED_ROW(done + row);
            if (DV % 8 == 0) {
                if (index < DV / 8) STW4(result, place * DV + 8 * index, quad);
            } else {
                store_output4(PASS place, 8 * index, unpack4(OPERAND_TYPE, quad.xy));
                store_output4(PASS place, 8 * index + 4, unpack4(OPERAND_TYPE, quad.zw));
            }
        }
        if (STAGED < ROWS) BARRIER();
    }
}
