// A decode on NVIDIA's matrix units: S = Q K^T, P = exp(S - top), acc^T += V^T P^T, for one query's rows, up to eight.
// attention.h gives the buffers. If p.appends, each query's own key and value are first written to their page.
//
// Keys and values go from the cache straight into the operands' registers, so the loop has no barrier.
// A work-group owns ROWS rows, and each subgroup is a stream that takes 16 keys of every block into
// softmaxes of its own. The streams are merged at the end. Lane 4 g + t has
//   of Q    row g, and of K keys g / 2 * 4 + g % 2 and the one two further: 16-byte quads t, t + 4, ...
//   of S    row g, keys 4 t to 4 t + 3
//   of V    those four keys: quads g, g + 8, ...
//   of acc  those quads' columns, for rows 2 t and 2 t + 1
// int8 and fp8 are multiplied as codes. The keys' scales go onto the scores, and the values' onto the weights.

#include "../include/half_pairs.h"
#include "../include/scaling.h"
#include "mma_words.h"
#include "page_runs.h"
#include "scores.h"
#define LANES SUBGROUP
#define LANES_SHUFFLE
#include "write_row.h"

#define STREAMS (GROUP / SUBGROUP)
#define BLOCK (16 * STREAMS)
#define IN_QUAD(type) (16 / TYPE_BYTES(type))  // elements
#define K_LOADS ((K_WORDS + 15) / 16)
#define V_LOADS ((V_WORDS + 31) / 32)
#define K_STEPS (IN_QUAD(K_TYPE) / 8)  // A operands for each load
#define V_STEPS (IN_QUAD(V_TYPE) / 2)
#define OPERANDS(type) (QUANTISED(type) ? TYPE_F16 : type)
#define CODE_UNIT(type) (type == TYPE_FP8 ? 256.0f : 1.0f)
#define SCALES_QUERIES (Q_INT8 != 0 || q_type != OPERANDS(K_TYPE))  // to codes, or into float16's range
#define LIFT 16384.0f  // keeps small weights clear of float16's subnormals
#define LEAST_WEIGHT 1e-36f

// Bytes 0 and 2 of a word of codes, and bytes 1 and 3, as exact float16 multiples of CODE_UNIT.
INLINE uint2 code_halves(int type, uint word) {
    if (type == TYPE_FP8)
        return make_uint2((word << 8 & 0x80008000u) | (word << 7 & 0x3f803f80u), (word & 0x80008000u) | (word >> 1 & 0x3f803f80u));
    const uint zero = 0x64806480u;  // 1024 + 128, whose last bit is worth 1
    return make_uint2(subtract_halves((word & 0x00ff00ffu) ^ zero, zero), subtract_halves((word >> 8 & 0x00ff00ffu) ^ zero, zero));
}

// For one product, two adjacent columns of two keys' quads: each word has one column of both.
INLINE uint2 value_pairs(uint4 first, uint4 second, int step) {
    const int word = QUANTISED(V_TYPE) ? step / 2 : step;
    const uint a = word_of(first, word), b = word_of(second, word);
    const uint2 halves = make_uint2((a & 0xffffu) | b << 16, a >> 16 | (b & 0xffff0000u));
    return QUANTISED(V_TYPE) ? code_halves(V_TYPE, step % 2 == 0 ? halves.x : halves.y) : halves;
}

// Eight elements of a query as an A operand. The second four lie in rows 8 to 15, which have no other use.
INLINE uint4 query_words(float4 low, float4 high) {
    if (QUANTISED(K_TYPE)) {
        low = low.xzyw;
        high = high.xzyw;
    }
    return make_uint4(pack_words(OPERANDS(K_TYPE), low.x, low.y), pack_words(OPERANDS(K_TYPE), high.x, high.y),
                      pack_words(OPERANDS(K_TYPE), low.z, low.w), pack_words(OPERANDS(K_TYPE), high.z, high.w));
}

// q . k for two of the lane's keys, which are of `type`. Each product is right in only its upper or its lower rows.
CONSTANT(KEY_QUADS, K_LOADS)
CONSTANT(QUERY_QUADS, K_LOADS * K_STEPS)
INLINE float2 products(CONTEXT int type, uint4 queries[QUERY_QUADS], uint4 keys[KEY_QUADS]) {
#ifndef GLSL
    if (Q_INT8 != 0) {
        int4 upper = 0, lower = 0;
        EACH(i, K_LOADS) {
            upper = mma_bytes(queries[i], keys[i].xy, upper);
            lower = mma_bytes(queries[i], keys[i].zw, lower);
        }
        return make2(to_float(upper.x + lower.z), to_float(upper.y + lower.w));
    }
#endif
    float4 upper = splat4(0.0f), lower = splat4(0.0f);
    EACH(i, K_LOADS) EACH(step, K_STEPS) {
        const uint2 first = QUANTISED(type) ? code_halves(type, word_of(keys[i], 2 * step)) : keys[i].xy;
        const uint2 second = QUANTISED(type) ? code_halves(type, word_of(keys[i], 2 * step + 1)) : keys[i].zw;
        upper = mma_words(OPERANDS(K_TYPE), queries[i * K_STEPS + step], first, upper);
        lower = mma_words(OPERANDS(K_TYPE), queries[i * K_STEPS + step], second, lower);
    }
    return (upper.xy + lower.zw) * CODE_UNIT(type);
}

// The first of the 16 keys that a stream loads for a block. Where its own are out of sight, it loads others.
INLINE int loaded_key(Tile t, int block) {
    return min(max(block * BLOCK + 16 * SUBGROUP_ID, t.first_key), t.end_key - 1) & ~15;
}

// The centres of four of a stream's blocks are multiplied at once, like eight keys. This is the page of the lane's.
INLINE int page_of_centre(CONTEXT Tile t, int first) { return page_at(PASS t, loaded_key(t, first + LANE_ID / 8 * p.splits) / PAGE); }

// Lane 4 g + t gets q . centre for the t-th of those blocks.
INLINE float centre_products(CONTEXT Tile t, uint4 queries[QUERY_QUADS], int page) {
    uint4 digits[KEY_QUADS];
#define LOAD_DIGITS(segment) \
    EACH(i, K_LOADS) digits[i] = RUN_QUAD(segment, centre_word(PASS page, t.head, LANE_ID / 4 % 2) + min(LANE_ID % 4 * 4 + 16 * i, K_WORDS - 4));
    FROM_PAGE(page, LOAD_DIGITS)
    const float2 by_digit = products(PASS TYPE_I8, queries, digits);
    return 256.0f * by_digit.x + by_digit.y;
}

#define LOAD_SCALES(scales, segment, word) EACH(i, 2) scales[i] = as_float4(RUN_QUAD(segment, word + 4 * i));
#define LOAD_KEYS(segment)                                                                            \
    EACH(j, 2) EACH(i, K_LOADS) {                                                                     \
        const int at = key_at(PASS t, page, slot + row / 2 * 4 + row % 2 + 2 * j) + 4 * part + 16 * i; \
        keys[j][i] = make_uint4(0u, 0u, 0u, 0u);                                                      \
        if (K_WORDS % 16 == 0 || 4 * part + 16 * i < K_WORDS) keys[j][i] = RUN_QUAD(segment, at);     \
    }                                                                                                 \
    if (QUANTISED(K_TYPE)) LOAD_SCALES(key_scales, segment, key_scale_word(PASS page, t.head, slot + 4 * part))
#define LOAD_VALUES(segment)                                                                          \
    EACH(j, 4) EACH(i, V_LOADS)                                                                       \
        values[j][i] = RUN_QUAD(segment, value_at(PASS t, page, slot + 4 * part + j) + min(4 * row + 32 * i, V_WORDS - 4)); \
    if (QUANTISED(V_TYPE)) LOAD_SCALES(value_scales, segment, value_scale_word(PASS page, t.head, slot + 4 * part))
#define SCALES(pairs) make4(pairs[0].x, pairs[0].z, pairs[1].x, pairs[1].z)
#define OFFSETS(pairs) make4(pairs[0].y, pairs[0].w, pairs[1].y, pairs[1].w)

// The group that will read the last key writes it: one subgroup the key, and another the value.
INLINE void append(CONTEXT Tile t) {
    const int key = t.diagonal, row = t.token * p.kv_heads + t.head;
    if (p.appends == 0 || key < t.first_key || key >= t.end_key || key / BLOCK % p.splits != t.split) return;
    if (SUBGROUP_ID < 2)
        write_row(PASS page_row(PASS LANE_ID, SUBGROUP_ID, row, key % PAGE == 0 ? row : -1, page_at(PASS t, key / PAGE), t.head, key % PAGE));
#ifdef GLSL
    memoryBarrierBuffer();
#endif
    GLOBAL_BARRIER();
}

// Adds the streams' softmaxes to the one that the launch resumes, and stores that.
INLINE void merge_streams(CONTEXT Tile t) {
    for (int item = LOCAL_ID; item < t.rows * (DVP / 4); item += GROUP) {
        const int r = item / (DVP / 4), quad = item % (DVP / 4), at = partial_at(PASS row_of(PASS t, r), t.split);
        float4 stats = make4(NO_SCORE, 0.0f, 0.0f, 0.0f), merged = splat4(0.0f);
        if (p.resume != 0) {
            stats = stream_stats[STREAMS * ROWS + r];
            merged = LD4(partial, at + 4 * quad);
        }
        float peak = stats.x;
        EACH(i, STREAMS) peak = fmax(peak, stream_stats[i * ROWS + r].x);
        float sum = stats.y * weight_of(stats.x, peak);
        merged *= weight_of(stats.x, peak);
        EACH(i, STREAMS) {
            const float4 own = stream_stats[i * ROWS + r];
            const float kept = weight_of(own.x, peak);
            sum += kept * own.y;
            merged += kept * (stream_acc[(i * ROWS + r) * (DVP / 4) + quad] * own.z + own.w);
        }
        store_row4(PASS t, r, 4 * quad, merged, peak, sum);
    }
}

KERNEL {
    const Tile t = find_tile(PASS GROUP_ID);
    if (t.rows == 0) return;
    const int row = LANE_ID / 4, part = LANE_ID % 4, first = first_block(PASS t, BLOCK);
    const int end = t.first_key < t.end_key ? (t.end_key + BLOCK - 1) / BLOCK : 0;
    int page = first < end ? page_at(PASS t, loaded_key(t, first) / PAGE) : 0, slot = loaded_key(t, first) & (PAGE - 1);
    int centre_page = QUANTISED(K_TYPE) && first < end ? page_of_centre(PASS t, first) : 0;
    if (IN_PLACE == 0) append(PASS t);

    // Keys and values take turns in the registers. That leaves room for more subgroups, which hide the wait.
    uint4 keys[2][KEY_QUADS], values[4][V_LOADS];
    float4 key_scales[2], value_scales[2];
    if (first < end) { FROM_PAGE(page, LOAD_KEYS) }

    // Rows past the tile's last repeat it. All are of one query, so they see the tile's keys.
    const int own_row = row_of(PASS t, min(row, t.rows - 1)), mask_row = mask_of(PASS t, min(row, t.rows - 1));
#define QUERY(n, side) query4(PASS own_row, ((n) / K_STEPS * 4 + part) * IN_QUAD(K_TYPE) + (n) % K_STEPS * 8 + 4 * side)
    float size = SMALLEST_RANGE, query_sum = 0.0f;
    if (SCALES_QUERIES) {
        EACH(n, QUERY_QUADS) size = fmax(size, max4(fmax(fabs(QUERY(n, 0)), fabs(QUERY(n, 1)))));
        size = quad_max(PASS size);
    }
    const float2 scaling = Q_INT8 != 0 ? make2(127.0f / size, size / 127.0f) : SCALES_QUERIES ? power_scaling(size, 14) : make2(1.0f, 1.0f);
    uint4 queries[QUERY_QUADS];
    EACH(n, QUERY_QUADS) {
        float4 low = QUERY(n, 0) * scaling.x, high = QUERY(n, 1) * scaling.x;
        if (Q_INT8 != 0) {
            low = rint(low);
            high = rint(high);
        }
        query_sum += sum4(low + high);
        queries[n] = query_words(low, high);
#ifndef GLSL
        if (Q_INT8 != 0 && n % 2 == 0) queries[n / 2].xz = make_uint2(pack_codes(low), pack_codes(high));
        if (Q_INT8 != 0 && n % 2 == 1) queries[n / 2].yw = make_uint2(pack_codes(low), pack_codes(high));
#endif
    }
    if (QUANTISED(K_TYPE)) query_sum = quad_sum(PASS query_sum);
    if (p.resume != 0 && LOCAL_ID < t.rows)
        stream_stats[STREAMS * ROWS + LOCAL_ID] = LD4(partial, partial_at(PASS row_of(PASS t, LOCAL_ID), t.split) + PARTIAL_STATS);

    // The row's sums are acc * heaviest / LIFT + offset. total and offset are this lane's parts.
    float4 acc[V_LOADS * V_STEPS];
    float top = NO_SCORE, total = 0.0f, offset = 0.0f, heaviest = QUANTISED(V_TYPE) ? LEAST_WEIGHT : 1.0f;
    EACH(n, V_LOADS * V_STEPS) acc[n] = splat4(0.0f);
    float by_centres = 0.0f;
    NO_UNROLL for (int block = first, turn = 0; block < end; block += p.splits, turn = (turn + 1) & 3) {
        const int start = block * BLOCK + 16 * SUBGROUP_ID, next = loaded_key(t, block + p.splits);
        const int next_page = page_at(PASS t, next / PAGE);

        if (QUANTISED(K_TYPE) && turn == 0) {
            by_centres = centre_products(PASS t, queries, centre_page);
            centre_page = page_of_centre(PASS t, block + 4 * p.splits);
        }
        const float2 low = products(PASS K_TYPE, queries, keys[0]), high = products(PASS K_TYPE, queries, keys[1]);
        float4 product = make4(low.x, low.y, high.x, high.y);
        if (QUANTISED(K_TYPE)) {
            const float4 scales = SCALES(key_scales);
            const float4 units = make4(centre_unit(scales.x), centre_unit(scales.y), centre_unit(scales.z), centre_unit(scales.w));
            product = product * scales + query_sum * OFFSETS(key_scales) + shuffle_xor(by_centres, part ^ turn) * units;
        }
        product *= scaling.y;
        FROM_VALUES(page, LOAD_VALUES)
        page = next_page;
        slot = next & (PAGE - 1);

        float scores[4], risen = top;
        EACH(j, 4) {
            const int key = start + 4 * part + j;
            const float bias = mask_bias(PASS t, mask_row, min(key, t.end_key - 1));
            scores[j] = biased(scaled(PASS part4(product, j)), key >= t.first_key && key < t.end_key ? bias : HIDDEN);
            risen = fmax(risen, scores[j]);
        }
        risen = quad_max(PASS risen);
        float kept = weight_of(top, risen), weights[4];
        top = risen;
        total *= kept;
        offset *= kept;
        EACH(j, 4) {
            weights[j] = weight_of(scores[j], top);
            total += weights[j];
        }

        if (QUANTISED(V_TYPE)) {
            // Codes are always finite, so it is enough to keep a hidden value's scale out.
            float peak = fmax(heaviest * kept, LEAST_WEIGHT);
            EACH(j, 4) {
                offset += is_hidden(scores[j]) ? 0.0f : weights[j] * part4(OFFSETS(value_scales), j);
                weights[j] = is_hidden(scores[j]) ? 0.0f : weights[j] * part4(SCALES(value_scales), j);
                peak = fmax(peak, weights[j]);
            }
            peak = quad_max(PASS peak);
            const float inverse = fast_recip(peak);
            kept = heaviest * kept == peak ? 1.0f : heaviest * kept * inverse;
            heaviest = peak;
            EACH(j, 4) weights[j] *= inverse;
        } else if (HAS(mask) || block * BLOCK < t.first_key || (block + 1) * BLOCK > t.end_key) {
            // A weight of 0 would not cancel a value that is not finite. The rows that see it get NaN by their totals.
            EACH(j, 4) {
                float faults = 0.0f;
                EACH(i, V_LOADS) faults += halves_are_finite(V_TYPE, values[j][i]) ? 0.0f : 1.0f;
                EACH(bit, 3) faults += shuffle_xor(faults, 4 << bit);
                if (faults != 0.0f) EACH(i, V_LOADS) values[j][i] = make_uint4(0u, 0u, 0u, 0u);
                if (faults != 0.0f && !is_hidden(scores[j])) total = NOT_A_NUMBER;
            }
        }

        if (any_lane(kept != 1.0f)) {
            const float even = shuffle_xor(kept, LANE_ID ^ 8 * part), odd = shuffle_xor(kept, LANE_ID ^ (8 * part + 4));
            EACH(n, V_LOADS * V_STEPS) acc[n] *= make4(even, odd, even, odd);
        }
        const uint2 b = make_uint2(pack_words(OPERANDS(V_TYPE), weights[0] * LIFT, weights[1] * LIFT),
                                   pack_words(OPERANDS(V_TYPE), weights[2] * LIFT, weights[3] * LIFT));
        EACH(i, V_LOADS) EACH(step, V_STEPS) {
            const uint2 near = value_pairs(values[0][i], values[1][i], step), far = value_pairs(values[2][i], values[3][i], step);
            acc[i * V_STEPS + step] = mma_words(OPERANDS(V_TYPE), make_uint4(near.x, near.y, far.x, far.y), b, acc[i * V_STEPS + step]);
        }
        if (block + p.splits < end) { FROM_PAGE(page, LOAD_KEYS) }
    }

    total = quad_sum(PASS total);
    if (QUANTISED(V_TYPE)) offset = quad_sum(PASS offset);
    if (part == 0 && row < ROWS) stream_stats[SUBGROUP_ID * ROWS + row] = make4(top, total, heaviest * (CODE_UNIT(V_TYPE) / LIFT), offset);
    EACH(i, V_LOADS) EACH(pair, V_STEPS / 2) {
        const int quad = (row + 8 * i) * (V_STEPS / 2) + pair, at = (SUBGROUP_ID * ROWS + 2 * part) * (DVP / 4) + quad;
        const float4 left = acc[i * V_STEPS + 2 * pair], right = acc[i * V_STEPS + 2 * pair + 1];
        if (quad < DVP / 4 && 2 * part < ROWS) stream_acc[at] = make4(left.x, left.z, right.x, right.z);
        if (quad < DVP / 4 && 2 * part + 1 < ROWS) stream_acc[at + DVP / 4] = make4(left.y, left.w, right.y, right.w);
    }
    GLOBAL_BARRIER();
    merge_streams(PASS t);
}
