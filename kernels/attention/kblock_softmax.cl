// Folds keys into running softmaxes, on any device and for any size, format and mask:
//   top' = max(top, scores),  total' = total exp(top - top') + sum exp(scores - top'),
//   acc' = acc exp(top - top') + sum exp(scores - top') value
// The buffers are those of attention.h. A work-group of PAGE invocations owns four rows,
// one in each component of a float4. An invocation scores one key of a page, then sums four columns.

#include "attention.h"

#define RUNS ((DVP / 4 + PAGE - 1) / PAGE)  // of four columns, for each invocation

INLINE float4 weights_of(float4 score, float4 top) {
    return make4(weight_of(score.x, top.x), weight_of(score.y, top.y), weight_of(score.z, top.z),
                 weight_of(score.w, top.w));
}

INLINE float query_element(CONTEXT Tile t, int r, int i) {
    return r < t.rows && i < D ? LD(q, row_of(PASS t, r) * D + i) : 0.0f;
}

// Stands in for a row past the tile's last, whose sums are never stored.
INLINE int partial_of(CONTEXT Tile t, int r) {
    return partial_at(PASS row_of(PASS t, min(r, t.rows - 1)), t.split);
}

INLINE float4 load_stat(CONTEXT Tile t, int i) {
    return make4(LD(partial, partial_of(PASS t, 0) + i), LD(partial, partial_of(PASS t, 1) + i),
                 LD(partial, partial_of(PASS t, 2) + i), LD(partial, partial_of(PASS t, 3) + i));
}

INLINE float4 quad_products(CONTEXT int i, float4 key) {
    return (queries[i] * key.x + queries[i + 1] * key.y) + (queries[i + 2] * key.z + queries[i + 3] * key.w);
}

INLINE float4 centre_products(CONTEXT int page, int head) {
    float4 sum = splat4(0.0f);
    for (int i = 0; i < DP; i += 4) sum += quad_products(PASS i, centre4(PASS page, head, i));
    return sum;
}

INLINE float4 float_products(CONTEXT int page, int word, float2 scales) {
    float4 sum = splat4(0.0f);
    for (int i = 0; i < DP; i += 4) {
        float4 key = row4(PASS K_TYPE, page, word, i);
        if (QUANTISED(K_TYPE)) key = key * scales.x + scales.y;
        sum += quad_products(PASS i, key);
    }
    return sum;
}

INLINE float4 integer_products(CONTEXT int page, int word) {
    int x = 0, y = 0, z = 0, w = 0;
    for (int i = 0; i < DP; i++) {
        const int code = to_int(page_word(PASS page, word + i / 4) << (24 - i % 4 * 8)) >> 24;
        x += code * to_int(queries[i].x);
        y += code * to_int(queries[i].y);
        z += code * to_int(queries[i].z);
        w += code * to_int(queries[i].w);
    }
    return make4(to_float(x), to_float(y), to_float(z), to_float(w));
}

KERNEL {
    const Tile t = find_tile(PASS GROUP_ID);
    if (t.rows == 0) return;
    const int lane = LOCAL_ID;
    for (int i = lane; i < DP; i += PAGE) {
        queries[i] = make4(query_element(PASS t, 0, i), query_element(PASS t, 1, i),
                           query_element(PASS t, 2, i), query_element(PASS t, 3, i));
    }
    float4 top = splat4(NO_SCORE), total = splat4(0.0f), acc[RUNS * 4];
    if (p.resume != 0) {
        top = load_stat(PASS t, PARTIAL_STATS);
        total = load_stat(PASS t, PARTIAL_STATS + 1);
    }
    for (int i = 0; i < RUNS * 4; i++) {
        const int column = (i / 4 * PAGE + lane) * 4;
        acc[i] = splat4(0.0f);
        if (p.resume != 0 && column < DVP) acc[i] = LD4(partial, partial_of(PASS t, i % 4) + column);
    }
    GLOBAL_BARRIER();

    float4 query_step = splat4(0.0f), code_sum = splat4(0.0f);
    if (Q_INT8 != 0) {
        float4 size = splat4(0.0f);
        for (int i = 0; i < DP; i++) size = fmax(size, fabs(queries[i]));
        const float4 inverse = 127.0f / fmax(size, splat4(SMALLEST_RANGE));
        // Codes cannot hold NaN or infinity, so the sum does.
        for (int i = 0; i < DP; i++) code_sum += rint(queries[i] * inverse);
        query_step = size / 127.0f;
        BARRIER();
        for (int i = lane; i < DP; i += PAGE) queries[i] = rint(queries[i] * inverse);
        BARRIER();
    }

    const int end_page = t.first_key < t.end_key ? (t.end_key + PAGE - 1) / PAGE : 0;
    for (int index = first_block(PASS t, PAGE); index < end_page; index += p.splits) {
        const int page = page_at(PASS t, index), key = index * PAGE + lane;
        float4 score = splat4(HIDDEN);
        if (key < t.end_key) {
            const int word = key_word(PASS page, t.head, lane);
            const float2 scales = row_scales(PASS K_TYPE, page, key_scale_word(PASS page, t.head, lane));
            float4 product;
            if (Q_INT8 != 0) product = integer_products(PASS page, word) * scales.x + code_sum * scales.y;
            else product = float_products(PASS page, word, scales);
            if (QUANTISED(K_TYPE)) product += centre_unit(scales.x) * centre_products(PASS page, t.head);
            if (Q_INT8 != 0) product *= query_step;
            score = make4(score_of(PASS t, 0, key, product.x), score_of(PASS t, 1, key, product.y),
                          score_of(PASS t, 2, key, product.z), score_of(PASS t, 3, key, product.w));
        }
        scores[lane] = score;
        BARRIER();

        const int count = min(PAGE, t.end_key - index * PAGE);
        float4 peak = top;
        for (int j = 0; j < count; j++) peak = fmax(peak, scores[j]);
        const float4 kept = weights_of(top, peak);
        top = peak;
        weights[lane] = weights_of(score, top);
        BARRIER();

        // A page is summed apart from the running sums, which keeps long caches accurate.
        for (int run = 0; run < RUNS; run++) {
            const int column = (run * PAGE + lane) * 4;
            if (column >= DVP) break;
            float4 sum = splat4(0.0f), x = sum, y = sum, z = sum, w = sum;
            for (int j = 0; j < count; j++) {
                const float4 weight = weights[j];
                if (weight.x + weight.y + weight.z + weight.w == 0.0f) continue;
                float4 value = row4(PASS V_TYPE, page, value_word(PASS page, t.head, j), column);
                if (QUANTISED(V_TYPE)) {
                    const float2 scales = row_scales(PASS V_TYPE, page, value_scale_word(PASS page, t.head, j));
                    value = value * scales.x + scales.y;
                }
                sum += weight;
                if (weight.x != 0.0f) x += value * weight.x;
                if (weight.y != 0.0f) y += value * weight.y;
                if (weight.z != 0.0f) z += value * weight.z;
                if (weight.w != 0.0f) w += value * weight.w;
            }
            if (run == 0) total = total * kept + sum;
            acc[run * 4] = acc[run * 4] * kept.x + x;
            acc[run * 4 + 1] = acc[run * 4 + 1] * kept.y + y;
            acc[run * 4 + 2] = acc[run * 4 + 2] * kept.z + z;
            acc[run * 4 + 3] = acc[run * 4 + 3] * kept.w + w;
        }
    }

    for (int i = 0; i < RUNS * 4; i++) {
        const int r = i % 4, column = (i / 4 * PAGE + lane) * 4;
        if (r < t.rows && column < DVP) {
            store_row4(PASS t, r, column, acc[i], part4(top, r), part4(total, r));
        }
    }
    BARRIER();  // without it, PoCL may take the branches after the last barrier to be uniform
}
