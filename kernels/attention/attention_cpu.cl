// Folds keys into running softmaxes on a CPU; kblock_softmax.cl has the formula, and
// attention.h the buffers. One work-item owns a tile of up to ROWS rows, in one of two ways:
//   few rows:   a vector runs along a key or a value, and a page is read once, at memory speed
//   many rows:  a vector holds 16 rows, so both products are broadcasts and the softmax needs no shuffle

#include "attention_cpu.h"

#define FEW_ROWS 12

// Many rows: BAND vectors of rows times SPAN keys or columns are summed in registers.
#ifdef __AVX512F__
#define BAND 2
#define SPAN 8
#define COLUMNS 4
#else
#define BAND 1
#define SPAN 4
#define COLUMNS 1
#endif
// Few rows: TOGETHER rows times RUN vectors of a value are.
#define RUN (V_VECTORS % COLUMNS == 0 ? COLUMNS : V_VECTORS % 2 == 0 && COLUMNS > 1 ? 2 : 1)

// Vector n of a row's weighted sum, with the values of weight 0 left out. Only a NaN makes that differ.
APART float16 sum_of_seen(Block block, int count, int n, const float* weights) {
    float16 sum = 0.0f;
    NO_UNROLL for (int slot = 0; slot < count; slot++) {
        if (weights[slot] != 0.0f) sum += value16(block, slot, n) * weights[slot];
    }
    return sum;
}

// Rows `r` to r + TOGETHER. While it reads the keys it asks for the values, and then for `next`.
APART void fold_few(CONTEXT Tile t, Rows* rows, int r, Block block, __global const uchar* next) {
    const int count = min(PAGE, t.end_key - block.first_key);
    Lanes weights[TOGETHER][PAGE / 16];
    float by_centre[TOGETHER];
    NO_UNROLL for (int i = 0; i < TOGETHER * QUANTISED(K_TYPE); i++) {
        float16 sum = 0.0f;
        for (int n = 0; n < K_VECTORS; n++) sum += rows->queries[AT(DP, r, n) + i] * centre16(block, n);
        by_centre[i] = sum16(sum);
    }
    NO_UNROLL for (int part = 0; part < PAGE / 16; part++) {
        float16 sums[TOGETHER][16];
        NO_UNROLL for (int j = 0; j < 16 && part * 16 < count; j++) {
            const int slot = min(part * 16 + j, count - 1);
            float16 sum[TOGETHER];
            UNROLL for (int i = 0; i < TOGETHER; i++) sum[i] = 0.0f;
            for (int at = 0; at < V_WORDS * 4; at += 64) PREFETCH(block.values + slot * V_WORDS * 4 + at);
            for (int n = 0; n < K_VECTORS; n++) {
                const float16 key = key16(block, slot, n);
                UNROLL for (int i = 0; i < TOGETHER; i++) sum[i] += rows->queries[AT(DP, r, n) + i] * key;
            }
            UNROLL for (int i = 0; i < TOGETHER; i++) sums[i][j] = sum[i];
        }
        NO_UNROLL for (int i = 0; i < TOGETHER; i++) {
            weights[i][part].vector = HIDDEN;
            if (part * 16 >= count) continue;
            float16 product = sums16(sums[i]);
            if (QUANTISED(K_TYPE)) {
                __global const float* pairs = (__global const float*)(block.key_scales + part * 16);
                const float16 a = READ16(pairs), b = READ16(pairs + 16), scales = (float16)(a.even, b.even);
                product = product * scales + rows->sum[r + i] * (float16)(a.odd, b.odd);
                product += by_centre[i] * as_float16((as_uint16(scales) & UNIT_BITS) << 24);  // centre_unit
            }
            const float16 bias = bias16(PASS t, rows, r + i, block.first_key + part * 16);
            weights[i][part].vector = score16(PASS product * rows->factor[r + i], bias);
        }
    }

    float16 kept[TOGETHER];
    Lanes seen[PAGE / 16] = {0.0f};
    NO_UNROLL for (int i = 0; i < TOGETHER; i++) {
        float16 peaks = rows->top[r + i], total = 0.0f;
        for (int part = 0; part < PAGE / 16; part++) peaks = larger16(weights[i][part].vector, peaks);
        const float top = largest16(peaks);
        for (int part = 0; part < PAGE / 16; part++) {
            const float16 weight = weights[i][part].vector = weights16(weights[i][part].vector, top);
            total += weight;
            seen[part].vector += weight;
        }
        kept[i] = weights16(rows->top[r + i], top);
        rows->top[r + i] = top;
        rows->total[r + i] = rows->total[r + i] * kept[i].x + sum16(total);
    }

    NO_UNROLL for (int n = 0; n < V_VECTORS; n += RUN) {
        float16 sum[TOGETHER][RUN];
        UNROLL for (int c = 0; c < TOGETHER * RUN; c++) sum[c / RUN][c % RUN] = 0.0f;
        NO_UNROLL for (int slot = 0; slot < count; slot++) {
            const int share = (K_WORDS * 4 * RUN + V_VECTORS - 1) / V_VECTORS;
            for (int at = 0; at < share; at += 64) PREFETCH(next + (n / RUN * PAGE + slot) * share + at);
            if (((float*)seen)[slot] == 0.0f) continue;
            UNROLL for (int c = 0; c < RUN; c++) {
                const float16 value = value16(block, slot, n + c);
                UNROLL for (int i = 0; i < TOGETHER; i++) sum[i][c] += value * ((float*)weights[i])[slot];
            }
        }
        UNROLL for (int c = 0; c < TOGETHER * RUN; c++) {
            float16 *acc = rows->acc + AT(DVP, r, n + c % RUN) + c / RUN, own = sum[c / RUN][c % RUN];
            if ((HAS(mask) || p.window != 0) && ANY16(own != own)) own = sum_of_seen(block, count, n + c % RUN, (float*)weights[c / RUN]);
            *acc = *acc * kept[c / RUN] + own;
        }
    }
}

// A page's keys or values as floats: where they lie if that is their type, else decoded.
#define FLOAT_AT(type, stored, decoded, i) \
    ((type) == TYPE_F32 ? ((__global const float*)(stored))[i] : ((const float*)(decoded))[i])

// Fills `scores` with the masks' biases for BAND vectors of rows from `r` on, and lists the slots
// from `first` to `end` that any of them sees. Returns how many those are.
APART int list_seen(CONTEXT Tile t, const Rows* rows, int r, int key, int first, int end, float16* scores, int* slots) {
    for (int part = first / 16; part * 16 < end; part++) {
        NO_UNROLL for (int b = 0; b < BAND; b++) {
            float16* biases = scores + b * PAGE + part * 16;
            NO_UNROLL for (int i = 0; i < 16; i++) biases[i] = bias16(PASS t, rows, r + b * 16 + i, key + part * 16);
            transpose16(biases);
        }
    }
    int count = 0;
    for (int slot = first; slot < end; slot++) {
        int16 seen = 0;
        UNROLL for (int b = 0; b < BAND; b++) seen |= scores[b * PAGE + slot] != HIDDEN;
        slots[count] = slot;
        count += ANY16(seen);
    }
    return count;
}

// BAND vectors of transposed rows from `r` on.
APART void fold_many(CONTEXT Tile t, Rows* rows, int r, Block block, const float16* keys, const float16* values) {
    const int last = min(r + BAND * 16, t.rows) - 1, key = block.first_key;
    const int first = max(0, rows->first[r] - key) / SPAN * SPAN, end = min(PAGE, rows->end[last] - key);
    const bool is_plain = !HAS(mask) && rows->first[last] <= key && rows->end[r] >= key + PAGE;
    float16 scores[BAND * PAGE];
    int slots[PAGE], count = PAGE;
    if (first >= end) return;
    if (is_plain) for (int slot = 0; slot < PAGE; slot++) slots[slot] = slot;
    else count = list_seen(PASS t, rows, r, key, first, end, scores, slots);
    if (count == 0) return;

    float16 top[BAND], total[BAND], kept[BAND], by_centre[BAND];
    UNROLL for (int b = 0; b < BAND; b++) by_centre[b] = 0.0f;
    NO_UNROLL for (int n = 0; n < K_VECTORS * QUANTISED(K_TYPE); n++) {
        const Lanes centre = {centre16(block, n)};
        NO_UNROLL for (int i = 0; i < 16; i++) EACH(b, BAND) by_centre[b] += rows->queries[(r / 16 + b) * DP + 16 * n + i] * centre.lanes[i];
    }
    UNROLL for (int b = 0; b < BAND; b++) top[b] = READ16(rows->top + r + 16 * b);
    NO_UNROLL for (int from = slots[0] / SPAN * SPAN; from <= slots[count - 1]; from += SPAN) {
        const float16* queries = rows->queries + r / 16 * DP;
        float16 sum[SPAN][BAND];
        UNROLL for (int c = 0; c < SPAN * BAND; c++) sum[c / BAND][c % BAND] = 0.0f;
        _Pragma("unroll 2") for (int i = 0; i < D; i++) {
            UNROLL for (int j = 0; j < SPAN; j++) {
                const float element = FLOAT_AT(K_TYPE, block.keys, keys, (size_t)from * DP + j * DP + i);
                UNROLL for (int b = 0; b < BAND; b++) sum[j][b] += queries[b * DP + i] * element;
            }
        }
        float16 products[SPAN][BAND];
        UNROLL for (int c = 0; c < SPAN * BAND; c++) products[c / BAND][c % BAND] = sum[c / BAND][c % BAND];
        NO_UNROLL for (int j = 0; j < SPAN; j++) {
            UNROLL for (int b = 0; b < BAND; b++) {
                float16 product = products[j][b], *score = scores + b * PAGE + from + j;
                if (QUANTISED(K_TYPE)) {
                    const float2 scales = block.key_scales[from + j];
                    product = product * scales.x + READ16(rows->sum + r + 16 * b) * scales.y + by_centre[b] * centre_unit(scales.x);
                }
                *score = score16(PASS product * READ16(rows->factor + r + 16 * b), is_plain ? 0.0f : *score);
                top[b] = larger16(*score, top[b]);
            }
        }
    }

    UNROLL for (int b = 0; b < BAND; b++) total[b] = 0.0f;
    float16 weights[PAGE][BAND];
    NO_UNROLL for (int j = 0; j < count; j++) {
        UNROLL for (int b = 0; b < BAND; b++) total[b] += weights[j][b] = weights16(scores[b * PAGE + slots[j]], top[b]);
    }
    UNROLL for (int b = 0; b < BAND; b++) {
        kept[b] = weights16(READ16(rows->top + r + 16 * b), top[b]);
        WRITE16(top[b], rows->top + r + 16 * b);
        total[b] += READ16(rows->total + r + 16 * b) * kept[b];
        WRITE16(total[b], rows->total + r + 16 * b);
    }

    NO_UNROLL for (int from = 0; from < DV; from += SPAN) {
        float16 sum[SPAN][BAND];
        UNROLL for (int c = 0; c < SPAN * BAND; c++) sum[c / BAND][c % BAND] = 0.0f;
        _Pragma("unroll 2") for (int j = 0; j < count; j++) {
            const size_t at = slots[j] * DVP + from;
            UNROLL for (int i = 0; i < SPAN; i++) {
                const float element = FLOAT_AT(V_TYPE, block.values, values, at + i);
                UNROLL for (int b = 0; b < BAND; b++) sum[i][b] += weights[j][b] * element;
            }
        }
        // A value that is not finite leaves no row's sum finite, so one row tells.
        float probe = 0.0f;
        UNROLL for (int i = 0; i < SPAN; i++) probe += is_plain ? 0.0f : sum[i][0].x;
        float16* acc = rows->acc + r / 16 * DVP + from;
        if (is_finite(probe)) {
            UNROLL for (int c = 0; c < SPAN * BAND; c++) {
                const int b = c % BAND, i = c / BAND;
                acc[b * DVP + i] = acc[b * DVP + i] * kept[b] + sum[i][b];
            }
            continue;
        }
        NO_UNROLL for (int c = 0; c < SPAN * BAND; c++) {
            const int b = c % BAND, i = c / BAND;
            acc[b * DVP + i] *= kept[b];
            NO_UNROLL for (int j = 0; j < count; j++) {
                const float element = FLOAT_AT(V_TYPE, block.values, values, slots[j] * DVP + from + i);
                acc[b * DVP + i] += weights[j][b] != 0.0f ? weights[j][b] * element : 0.0f;
            }
        }
    }
}

APART void transpose_all(float16* vectors, int count) {
    NO_UNROLL for (int i = 0; i < count; i += 16) transpose16(vectors + i);
}

KERNEL {
    // Neighbouring work-items take the same head, whose keys then stay in the core's cache.
    const int each = p.groups / p.kv_heads;
    const Tile t = find_tile(PASS GROUP_ID % each * p.kv_heads + GROUP_ID / each);
    if (t.rows == 0) return;
    const bool is_few = t.rows <= FEW_ROWS;
    const int step = is_few ? TOGETHER : BAND * 16, count = (t.rows + step - 1) / step * step;
    Rows rows;
    load_rows(PASS t, &rows, count);
    if (!is_few) {
        transpose_all(rows.queries, count / 16 * DP);
        if (p.resume) transpose_all(rows.acc, count / 16 * DVP);
    }

    const int end_page = t.first_key < t.end_key ? (t.end_key + PAGE - 1) / PAGE : 0;
    for (int index = first_block(PASS t, PAGE); index < end_page; index += p.splits) {
        const Block block = block_at(PASS t, index);
        if (is_few) {
            __global const uchar* next = block_at(PASS t, index + p.splits < end_page ? index + p.splits : index).keys;
            NO_UNROLL for (int r = 0; r < count; r += TOGETHER) fold_few(PASS t, &rows, r, block, next);
            continue;
        }
        float16 keys[K_TYPE == TYPE_F32 ? 1 : PAGE * K_VECTORS], values[V_TYPE == TYPE_F32 ? 1 : PAGE * V_VECTORS];
        for (int i = 0; K_TYPE != TYPE_F32 && i < PAGE * K_VECTORS; i++) keys[i] = key16(block, 0, i);
        for (int slot = 0; V_TYPE != TYPE_F32 && slot < PAGE; slot++) {
            for (int n = 0; n < V_VECTORS; n++) values[slot * V_VECTORS + n] = value16(block, slot, n);
        }
        NO_UNROLL for (int r = 0; r < count; r += BAND * 16) fold_many(PASS t, &rows, r, block, keys, values);
    }

    if (!is_few) transpose_all(rows.acc, count / 16 * DVP);
    store_rows(PASS t, &rows);
}
