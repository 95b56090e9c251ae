// Folds keys into running softmaxes in float32, as two register-tiled products for each page:
// S = Q K^T, P = exp(S - top), acc += P V. attention.h gives the buffers.
//
// A work-group owns ROWS rows and is a grid of BANDS x LANES invocations. Invocation (band, lane) has
// the rows band + i * BANDS; of S the keys lane + j * LANES; and of acc the quads lane + j * LANES.
// `stage` holds in turn DEPTH columns of Q and K, and VALUE_KEYS rows of V, so that shared memory
// does not grow with the head size.

#define KEYS PAGE
#include "key_blocks.h"
#include "page_runs.h"

#define BANDS (GROUP / LANES)
#define OWN_ROWS (ROWS / BANDS)
#define OWN_KEYS (PAGE / LANES)
#define OWN_QUADS ((DVP / 4 + LANES - 1) / LANES)
#define QK_STRIDE (DEPTH / 4 + 1)
#define KEYS_AT (ROWS * QK_STRIDE)
#define V_STRIDE (OWN_QUADS * LANES)
#define P_STRIDE (PAGE / 4 + 1)

#define LOAD_KEYS(segment) FOR_RUNS(PAGE, DEPTH / 8) { LOAD_KEY_RUN(key_runs[i], segment, page, row, column / 8 + index) }
#define LOAD_VALUES(segment) \
    FOR_RUNS(VALUE_KEYS, DVP / 8) { LOAD_VALUE_RUN(value_runs[i], segment, page, slot + row, index) }

#ifdef HAS_DOT
#define CODE_STRIDE (DP / 16 + 1)
#define LOAD_CODES(segment)                                                                           \
    FOR_RUNS(PAGE, DP / 16) key_codes[i] = RUN_QUAD(segment, key_at(PASS t, page, row) + 4 * index); \
    if (LOCAL_ID < PAGE) own_scales = RUN_PAIR(segment, key_scale_word(PASS page, t.head, LOCAL_ID));

// Fills `query_codes`. Each row ends with the sum of its codes, by which a key's offset counts, and their unit.
INLINE void list_codes(CONTEXT_ONLY) {
    for (int item = LOCAL_ID; item < ROWS * (DP / 4); item += GROUP) {
        const int r = item / (DP / 4), word = item % (DP / 4);
        QUAD_WORD(query_codes, r * CODE_STRIDE, word) = pack_codes(listed_codes4(PASS r, 4 * word));
    }
    BARRIER();
    for (int r = LOCAL_ID; r < ROWS; r += GROUP) {
        int sum = 0;
        for (int word = 0; word < DP / 4; word++) sum = dot_bytes(QUAD_WORD(query_codes, r * CODE_STRIDE, word), 0x01010101u, sum);
        query_codes[r * CODE_STRIDE + DP / 16] = as_uint4(make4(to_float(sum), QUERY_UNIT(r), 0.0f, 0.0f));
    }
}

// Fills the last two words of those rows with their products with the digits of a page's centre.
INLINE void list_by_centre(CONTEXT Tile t, int page) {
    for (int item = LOCAL_ID; item < 2 * ROWS; item += GROUP) {
        const int r = item / 2, digit = item % 2;
        int sum = 0;
        for (int quad = 0; quad < DP / 16; quad++) {
            const uint4 query = query_codes[r * CODE_STRIDE + quad], digits = page_quad(PASS page, centre_word(PASS page, t.head, digit) + 4 * quad);
            EACH(i, 4) sum = dot_bytes(word_of(query, i), word_of(digits, i), sum);
        }
        QUAD_WORD(query_codes, r * CODE_STRIDE + DP / 16, 2 + digit) = as_uint(to_float(sum));
    }
}
#endif

KERNEL {
    const Tile t = find_tile(PASS GROUP_ID);
    if (t.rows == 0) return;
    list_rows(PASS t);
#ifdef HAS_DOT
    list_codes(PASS_ONLY);
#endif
    const int lane = LOCAL_ID & (LANES - 1), band = to_int(to_uint(LOCAL_ID) / to_uint(LANES));

    float top[OWN_ROWS], total[OWN_ROWS];  // total is this invocation's part
    float4 acc[OWN_ROWS][OWN_QUADS];
    EACH(i, OWN_ROWS) {
        const float4 stats = load_stats(PASS t, band + i * BANDS);
        top[i] = stats.x;
        total[i] = lane == 0 ? stats.y : 0.0f;
        EACH(j, OWN_QUADS) acc[i][j] = load_acc4(PASS t, band + i * BANDS, 4 * (lane + j * LANES));
    }

    NO_UNROLL for (int block = first_block(PASS t, PAGE); block * PAGE < t.end_key; block += p.splits) {
        const int page = page_at(PASS t, block), start = block * PAGE;
        float scores[OWN_ROWS][OWN_KEYS];
#ifdef HAS_DOT
        uint4 key_codes[RUNS_EACH(PAGE, DP / 16)];
        uint2 own_scales = make_uint2(0u, 0u);
        FROM_PAGE(page, LOAD_CODES)
        BARRIER();
        FOR_RUNS(PAGE, DP / 16) stage[row * CODE_STRIDE + index] = key_codes[i];
        if (LOCAL_ID < PAGE) stage[LOCAL_ID * CODE_STRIDE + DP / 16] = own_scales.xyxy;
        list_by_centre(PASS t, page);
        BARRIER();
        int sums[OWN_ROWS][OWN_KEYS];
        EACH(i, OWN_ROWS) EACH(j, OWN_KEYS) sums[i][j] = 0;
        NO_UNROLL for (int quad = 0; quad < DP / 16; quad++) {
            uint4 keys[OWN_KEYS];
            EACH(j, OWN_KEYS) keys[j] = stage[(lane + j * LANES) * CODE_STRIDE + quad];
            EACH(i, OWN_ROWS) {
                const uint4 query = query_codes[(band + i * BANDS) * CODE_STRIDE + quad];
                EACH(j, OWN_KEYS) {
                    sums[i][j] = dot_bytes(query.y, keys[j].y, dot_bytes(query.x, keys[j].x, sums[i][j]));
                    sums[i][j] = dot_bytes(query.w, keys[j].w, dot_bytes(query.z, keys[j].z, sums[i][j]));
                }
            }
        }
        EACH(j, OWN_KEYS) {
            const float4 scales = as_float4(stage[(lane + j * LANES) * CODE_STRIDE + DP / 16]);
            EACH(i, OWN_ROWS) {
                const float4 query = as_float4(query_codes[(band + i * BANDS) * CODE_STRIDE + DP / 16]);
                const float own = to_float(sums[i][j]) * scales.x + query.x * scales.y;
                scores[i][j] = (own + centre_unit(scales.x) * (256.0f * query.z + query.w)) * query.y;
            }
        }
#else
        EACH(i, OWN_ROWS) EACH(j, OWN_KEYS) scores[i][j] = 0.0f;
        NO_UNROLL for (int column = 0; column < DP; column += DEPTH) {
            Run key_runs[RUNS_EACH(PAGE, DEPTH / 8)];
            float4 asked[RUNS_EACH(ROWS, DEPTH / 4)];
            FROM_PAGE(page, LOAD_KEYS)
            FOR_RUNS(ROWS, DEPTH / 4) asked[i] = listed_query4(PASS row, column + 4 * index);
            BARRIER();
            FOR_RUNS(ROWS, DEPTH / 4) stage[row * QK_STRIDE + index] = as_uint4(asked[i]);
            FOR_RUNS(PAGE, DEPTH / 8) EACH(part, 2)
                stage[KEYS_AT + row * QK_STRIDE + 2 * index + part] = as_uint4(key4(key_runs[i], key_runs[0], part));
            BARRIER();
            NO_UNROLL for (int pair = 0; pair < DEPTH / 4; pair += 2) EACH(d, 2) {
                float4 keys[OWN_KEYS];
                EACH(j, OWN_KEYS) keys[j] = as_float4(stage[KEYS_AT + (lane + j * LANES) * QK_STRIDE + pair + d]);
                EACH(i, OWN_ROWS) {
                    const float4 query = as_float4(stage[(band + i * BANDS) * QK_STRIDE + pair + d]);
                    EACH(j, OWN_KEYS) scores[i][j] = add_products(scores[i][j], query, keys[j]);
                }
            }
        }
#endif

        EACH(i, OWN_ROWS) EACH(j, OWN_KEYS) scores[i][j] = scaled(PASS scores[i][j]);
        if (may_hide(PASS start)) EACH(i, OWN_ROWS) EACH(j, OWN_KEYS)
            scores[i][j] = biased(scores[i][j], bias_of(PASS t, band + i * BANDS, start + lane + j * LANES));
        EACH(i, OWN_ROWS) {
            float peak = top[i];
            EACH(j, OWN_KEYS) peak = fmax(peak, scores[i][j]);
            QUAD_FLOAT(by_lane, (band + i * BANDS) * (LANES / 4) + lane / 4, lane & 3) = peak;
        }
        BARRIER();
        EACH(i, OWN_ROWS) {
            const int r = band + i * BANDS;
            float4 peaks = by_lane[r * (LANES / 4)];
            EACH(j, LANES / 4) peaks = fmax(peaks, by_lane[r * (LANES / 4) + j]);
            const float risen = max4(peaks), kept = weight_of(top[i], risen);
            top[i] = risen;
            total[i] *= kept;
            EACH(j, OWN_QUADS) acc[i][j] *= kept;
            EACH(j, OWN_KEYS) {
                const float weight = weight_of(scores[i][j], risen);
                total[i] += weight;
                QUAD_FLOAT(weights, r * P_STRIDE + lane / 4 + j * (LANES / 4), lane & 3) = weight;
            }
        }

        NO_UNROLL for (int slot = 0; slot < PAGE && start + slot < t.end_key; slot += VALUE_KEYS) {
            Run value_runs[RUNS_EACH(VALUE_KEYS, DVP / 8)];
            FROM_VALUES(page, LOAD_VALUES)
            BARRIER();
            FOR_RUNS(VALUE_KEYS, DVP / 8) {
                const float4 low = value4(value_runs[i], 0), high = value4(value_runs[i], 1);
                const bool dropped = must_drop(PASS t, start + slot + row, are_finite(low, high));
                stage[row * V_STRIDE + 2 * index] = as_uint4(dropped ? splat4(0.0f) : low);
                stage[row * V_STRIDE + 2 * index + 1] = as_uint4(dropped ? splat4(0.0f) : high);
            }
            BARRIER();
            NO_UNROLL for (int quad = 0; quad < VALUE_KEYS / 4; quad++) {
                float4 weight[OWN_ROWS];
                EACH(i, OWN_ROWS) weight[i] = weights[(band + i * BANDS) * P_STRIDE + slot / 4 + quad];
                EACH(key, 4) EACH(j, OWN_QUADS) {
                    const float4 value = as_float4(stage[(4 * quad + key) * V_STRIDE + lane + j * LANES]);
                    EACH(i, OWN_ROWS) acc[i][j] += part4(weight[i], key) * value;
                }
            }
        }
    }

    GLOBAL_BARRIER();
    EACH(i, OWN_ROWS) QUAD_FLOAT(by_lane, (band + i * BANDS) * (LANES / 4) + lane / 4, lane & 3) = total[i];
    BARRIER();
    EACH(i, OWN_ROWS) {
        const int r = band + i * BANDS;
        float4 parts = splat4(0.0f);
        EACH(j, LANES / 4) parts += by_lane[r * (LANES / 4) + j];
        const float sum = sum4(parts) + as_float(spoilt_rows[r]);
        EACH(j, OWN_QUADS)
            if (r < t.rows && lane + j * LANES < DVP / 4) store_row4(PASS t, r, 4 * (lane + j * LANES), acc[i][j], top[i], sum);
    }
    BARRIER();  // without it PoCL takes the first invocation's way through the branches above for all
}
