// The whole delta layer on a CPU, token by token, with S left where it is: for decode, for gates
// by row and for keeping a journal. Buffers are as in delta_cpu.h and delta_recurrent.cl.
//   S = exp(g) S;  w = beta (v - S^T k);  out = scale (S^T q + (k . q) w);  S += k (x) w
// A work-group is one work-item, which owns HEADS heads over one span.

#include "delta_cpu.h"
#include "../include/journal.h"

// Rows of S that are read side by side. Going along whole rows keeps the hardware's prefetcher ahead.
// Where a row's sums fit in registers, one row at a time is faster.
#if defined(__AVX512F__) && VALUE_VECTORS <= 8
#define BAND 1
#define ALONG_ROW UNROLL
#else
#define BAND (K % 4 == 0 ? 4 : 1)
#define ALONG_ROW NO_UNROLL
#endif

KERNEL {
    Item item;
    if (!begin_item(PASS &item)) return;
    const Span span = item.span;
    bool fresh = STARTS_FRESH(span);
    for (int row = 0; row < HEADS * K && span.count == 0 && fresh; row++) {
        for (int n = 0; n < VALUE_VECTORS; n++) {
            const int at = ((span.row * p.heads + item.head) * K + row) * V + 16 * n;
            ST16(state, at, VALID(V, n), LD16_STATE(true, at, VALID(V, n)));
        }
    }

    for (int t = 0; t < span.count; t++, fresh = false) {
        union {
            float16 vectors[VECTORS];
            float lanes[16 * VECTORS];
        } token;
        fetch_token(PASS &item, t, token.vectors);
        const float* query = token.lanes;
        const float* key = token.lanes + 16 * KEY_VECTORS;
        float16 products = 0.0f;
        for (int n = 0; n < KEY_VECTORS; n++) products += token.vectors[n] * token.vectors[KEY_VECTORS + n];
        const float overlap = sum16(products);

        const int entry = HAS(journal) ? journal_entry(PASS span, t) : 0;
        for (int n = owns_key(PASS &item) ? 0 : 2 * KEY_VECTORS; n < VECTORS && HAS(journal); n++) {
            if (HAS(conv_weight)) ST16(journal, entry + JOURNAL_INPUTS + item.source[n], lanes_of(n), item.past[n][W - 1]);
            if (n / KEY_VECTORS == 1) ST16(journal, entry + item.key_head * K + n % KEY_VECTORS * 16, lanes_of(n), token.vectors[n]);
        }

        for (int h = 0; h < HEADS; h++) {
            const int head = item.head + h, unit = (span.first + t) * p.heads + head;
            float2 decays[GATES];
            for (int i = 0; i < GATES; i++) {
                const float gate = HAS(g) ? LD(g, unit * GATES + i) : 0.0f;
                decays[i] = decay_of(gate);
                if (HAS(journal)) ST(journal, entry + JOURNAL_GATES + head * GATES + i, gate);
            }
            const int at = (span.row * p.heads + head) * K * V;
            float16 by_key[VALUE_VECTORS] = {0.0f}, by_query[VALUE_VECTORS] = {0.0f}, written[VALUE_VECTORS];
            NO_UNROLL for (int first = 0; first < K; first += BAND) {
                float16 keys[BAND], queries[BAND];
                EACH(i, BAND) {
                    const float decay = GATES > 1 ? decays[(first + i) % GATES].x + decays[(first + i) % GATES].y : 1.0f;
                    keys[i] = decay * key[first + i];
                    queries[i] = decay * query[first + i];
                }
                ALONG_ROW for (int n = 0; n < VALUE_VECTORS; n++) {
                    float16 key_sum = by_key[n], query_sum = by_query[n];
                    EACH(i, BAND) {
                        const float16 s = LD16_STATE(fresh, at + (first + i) * V + 16 * n, VALID(V, n));
                        key_sum += keys[i] * s;
                        query_sum += queries[i] * s;
                    }
                    by_key[n] = key_sum;
                    by_query[n] = query_sum;
                }
            }
            const float common_decay = GATES > 1 ? 1.0f : decays[0].x + decays[0].y;
            ALONG_ROW for (int n = 0; n < VALUE_VECTORS; n++) {
                const float16 value = token.vectors[VALUE_VECTOR(h, n)];
                written[n] = (HAS(beta) ? LD(beta, unit) : 1.0f) * (DELTA ? value - common_decay * by_key[n] : value);
                const float16 sum = p.scale * (common_decay * by_query[n] + overlap * written[n]);
                ST16(result, unit * V + 16 * n, VALID(V, n), HAS(skip) ? sum + LD(skip, head) * value : sum);
                if (HAS(journal)) ST16(journal, entry + JOURNAL_WRITTEN + head * V + 16 * n, VALID(V, n), written[n]);
            }
            // Backwards, since the last rows are the ones still in the first-level cache. Meanwhile
            // the next head's are asked for.
            NO_UNROLL for (int i = K - 1; i >= 0; i--) {
                const float2 decay = decays[i % GATES];
                const float16 row_key = key[i];
                EACH(n, VALUE_VECTORS) {
                    const float16 s = LD16_STATE(fresh, at + i * V + 16 * n, VALID(V, n));
                    PREFETCH(ADDRESS(state, at + i * V + 16 * n) + 4 * K * V);
                    ST16(state, at + i * V + 16 * n, VALID(V, n), s * decay.x + (s * decay.y + row_key * written[n]));
                }
            }
        }
    }
    end_item(PASS &item);
}
