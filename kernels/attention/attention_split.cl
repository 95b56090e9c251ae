// Folds keys into the running softmaxes of a few rows, in float32: a decode without matrix units.
// attention.h gives the buffers. Keys and values go straight from the cache to registers.
//
// A work-group owns ROWS rows and is STREAMS streams of LANES invocations. A stream takes every
// STREAMS-th key of a block into softmaxes of its own, and each lane has eight columns of q, the keys,
// the values and acc. The lanes add their products by shuffles if they share a subgroup, else in
// shared memory. The streams are merged at the end.

#include "key_blocks.h"
#include "page_runs.h"

#define STREAMS (GROUP / LANES)
#define OWN_KEYS (KEYS / STREAMS)
#define SCORES (OWN_KEYS * ROWS)

#define LOAD_KEYS(segment) \
    EACH(j, OWN_KEYS) { LOAD_KEY_RUN(key_runs[j], segment, page, slot + j * STREAMS, min(lane, DP / 8 - 1)) }
#define LOAD_VALUES(segment) \
    EACH(j, OWN_KEYS) { LOAD_VALUE_RUN(value_runs[j], segment, page, slot + j * STREAMS, min(lane, DVP / 8 - 1)) }

KERNEL {
    const Tile t = find_tile(PASS GROUP_ID);
    if (t.rows == 0) return;
    const int first = first_block(PASS t, KEYS);
    int page = page_of_block(PASS t, first);
    list_rows(PASS t);
    const int lane = LOCAL_ID & (LANES - 1), stream = to_int(to_uint(LOCAL_ID) / to_uint(LANES));

#ifdef HAS_DOT
    uint2 codes[ROWS];
    float code_sums[ROWS];  // by which a key's offset counts
    EACH(r, ROWS) {
        const float4 low = listed_codes4(PASS r, 8 * lane), high = listed_codes4(PASS r, 8 * lane + 4);
        codes[r] = make_uint2(pack_codes(low), pack_codes(high));
        code_sums[r] = sum4(low + high);
    }
#else
    float4 queries[ROWS][2];
    EACH(r, ROWS) EACH(part, 2) queries[r][part] = listed_query4(PASS r, 8 * lane + 4 * part);
#endif
    float4 acc[ROWS][2];
    float top[ROWS], total[ROWS];
    EACH(r, ROWS) {
        const float4 stats = load_stats(PASS t, r);
        top[r] = stats.x;
        total[r] = stream == 0 ? stats.y : 0.0f;
        EACH(part, 2) acc[r][part] = stream == 0 ? load_acc4(PASS t, r, 8 * lane + 4 * part) : splat4(0.0f);
    }

    // The next block's keys are loaded while this one's values are used, and its values while its keys are.
    Run key_runs[OWN_KEYS];
    int slot = (first * KEYS & (PAGE - 1)) + stream;
    if (first * KEYS < t.end_key) { FROM_PAGE(page, LOAD_KEYS) }
    NO_UNROLL for (int block = first; block * KEYS < t.end_key; block += p.splits) {
        const int start = block * KEYS, next_page = page_of_block(PASS t, block + p.splits);
        Run value_runs[OWN_KEYS];
        FROM_VALUES(page, LOAD_VALUES)

#ifdef HAS_DOT
        const uint4 digits = key_runs[0].high;
        float by_centre[ROWS];
        EACH(r, ROWS) {
            const int leading = dot_bytes(codes[r].y, digits.y, dot_bytes(codes[r].x, digits.x, 0));
            by_centre[r] = to_float(dot_bytes(codes[r].y, digits.w, dot_bytes(codes[r].x, digits.z, 256 * leading)));
        }
#endif
        float scores[OWN_KEYS][ROWS];
        EACH(j, OWN_KEYS) {
#ifdef HAS_DOT
            const uint4 key = key_runs[j].low;
            EACH(r, ROWS) {
                const int sum = dot_bytes(codes[r].y, key.y, dot_bytes(codes[r].x, key.x, 0));
                const float own = to_float(sum) * as_float(key.z) + code_sums[r] * as_float(key.w);
                scores[j][r] = (own + centre_unit(as_float(key.z)) * by_centre[r]) * QUERY_UNIT(r);
            }
#else
            const float4 low = key4(key_runs[j], key_runs[0], 0), high = key4(key_runs[j], key_runs[0], 1);
            EACH(r, ROWS) scores[j][r] = add_products(add_products(0.0f, queries[r][0], low), queries[r][1], high);
#endif
        }
#ifdef HAS_SUBGROUP
        if (LANES <= SUBGROUP) UNROLL for (int mask = 1; mask < LANES; mask *= 2) EACH(j, OWN_KEYS) EACH(r, ROWS)
            scores[j][r] += shuffle_xor(scores[j][r], mask);
#endif
        if (LANES > SUBGROUP) {
            const int at = stream * SCORES;
            EACH(j, OWN_KEYS) EACH(r, ROWS) products[(at + j * ROWS + r) * (LANES + 1) + lane] = scores[j][r];
            BARRIER();
            for (int n = at + lane; n < at + SCORES; n += LANES) {
                float sum = 0.0f;
                EACH(i, LANES) sum += products[n * (LANES + 1) + i];
                sums[n] = sum;
            }
            BARRIER();
            EACH(j, OWN_KEYS) EACH(r, ROWS) scores[j][r] = sums[at + j * ROWS + r];
        }

        page = next_page;
        slot = ((block + p.splits) * KEYS & (PAGE - 1)) + stream;
        if ((block + p.splits) * KEYS < t.end_key) { FROM_PAGE(page, LOAD_KEYS) }

        EACH(j, OWN_KEYS) EACH(r, ROWS) scores[j][r] = scaled(PASS scores[j][r]);
        if (may_hide(PASS start)) EACH(j, OWN_KEYS) {
            EACH(r, ROWS) scores[j][r] = biased(scores[j][r], bias_of(PASS t, r, start + stream + j * STREAMS));
            // A hidden value may be NaN. Only a mask tells one query's rows apart.
            if (!HAS(mask) && is_hidden(scores[j][0])) value_runs[j].low = value_runs[j].high = make_uint4(0u, 0u, 0u, 0u);
        }
        EACH(r, ROWS) {
            float risen = top[r];
            EACH(j, OWN_KEYS) risen = fmax(risen, scores[j][r]);
            const float kept = weight_of(top[r], risen);
            top[r] = risen;
            total[r] *= kept;
            EACH(part, 2) acc[r][part] *= kept;
        }
        EACH(j, OWN_KEYS) {
            const float4 low = value4(value_runs[j], 0), high = value4(value_runs[j], 1);
            EACH(r, ROWS) if (!HAS(mask) || !is_hidden(scores[j][r])) {
                const float weight = weight_of(scores[j][r], top[r]);
                total[r] += weight;
                acc[r][0] += weight * low;
                acc[r][1] += weight * high;
            }
        }
    }

    EACH(r, ROWS) {
        GLOBAL_BARRIER();
        if (lane == 0) stream_stats[stream] = make2(top[r], total[r]);
        EACH(part, 2) stream_acc[2 * LOCAL_ID + part] = acc[r][part];
        BARRIER();
        if (r < t.rows) for (int quad = LOCAL_ID; quad < DVP / 4; quad += GROUP) {
            float peak = NO_SCORE, sum = 0.0f;
            float4 merged = splat4(0.0f);
            for (int i = 0; i < STREAMS; i++) peak = fmax(peak, stream_stats[i].x);
            for (int i = 0; i < STREAMS; i++) {
                const float kept = weight_of(stream_stats[i].x, peak);
                sum += kept * stream_stats[i].y;
                merged += kept * stream_acc[2 * LANES * i + quad];
            }
            store_row4(PASS t, r, 4 * quad, merged, peak, sum);
        }
    }
    BARRIER();  // without it PoCL takes the first invocation's way through the branches above for all
}
