// The whole delta layer on a CPU, token by token, with S left where it is: for decode, for gates
// by row and for keeping a journal. Buffers are as in include/delta_cpu.h and delta_recurrent.cl.
//   S = exp(g) S;  w = beta (v - S^T k);  out = scale (S^T q + (k . q) w);  S += k (x) w
// A work-group is one work-item, which owns HEADS heads over one span.

#include "include/delta_cpu.h"
#include "include/journal.h"

#ifdef __AVX512F__
#define STRIP 8  // vectors of columns at a time: their sums must stay in registers
#else
#define STRIP 2
#endif

KERNEL {
    Item item;
    begin_item(PASS &item);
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

        const int slot = HAS(journal) ? journal_slot(PASS span.row, span.before + t) : 0;
        for (int n = owns_key(PASS &item) ? 0 : 2 * KEY_VECTORS; n < VECTORS && HAS(journal); n++) {
            if (HAS(conv_weight)) ST16(journal, slot + JOURNAL_INPUTS + item.source[n], lanes_of(n), item.past[n][W - 1]);
            if (n / KEY_VECTORS == 1) ST16(journal, slot + item.key_head * K + n % KEY_VECTORS * 16, lanes_of(n), token.vectors[n]);
        }

        for (int h = 0; h < HEADS; h++) {
            const int head = item.head + h, unit = (span.first + t) * p.heads + head;
            float2 decays[GATES];
            for (int i = 0; i < GATES; i++) {
                const float gate = HAS(g) ? LD(g, (span.first + t) * p.gate_stride + head * GATES + i) : 0.0f;
                decays[i] = decay_of(gate);
                if (HAS(journal)) ST(journal, slot + JOURNAL_GATES + head * GATES + i, gate);
            }
            NO_UNROLL for (int first = 0; first < VALUE_VECTORS; first += STRIP) {
                const int at = (span.row * p.heads + head) * K * V + 16 * first;
#define EACH_VECTOR UNROLL for (int n = 0; n < STRIP; n++) if (VALUE_VECTORS % STRIP == 0 || first + n < VALUE_VECTORS)
                float16 by_key[STRIP] = {0.0f}, by_query[STRIP] = {0.0f}, written[STRIP];
                NO_UNROLL for (int i = 0; i < K; i++) {
                    const float decay = decays[i % GATES].x + decays[i % GATES].y;
                    EACH_VECTOR {
                        const float16 s = LD16_STATE(fresh, at + i * V + 16 * n, VALID(V, first + n));
                        by_key[n] += (decay * key[i]) * s;
                        by_query[n] += (decay * query[i]) * s;
                    }
                }
                EACH_VECTOR {
                    const int column = 16 * (first + n), valid = VALID(V, first + n);
                    written[n] = token.vectors[VALUE_VECTOR(h, first + n)];
                    if (HAS(beta)) written[n] = LD(beta, unit) * (written[n] - by_key[n]);
                    if (HAS(result)) ST16(result, unit * V + column, valid, p.scale * (by_query[n] + overlap * written[n]));
                    if (HAS(journal)) ST16(journal, slot + JOURNAL_WRITTEN + head * V + column, valid, written[n]);
                }
                // Backwards, since the last rows are the ones still in the first-level cache.
                NO_UNROLL for (int i = K - 1; i >= 0; i--) {
                    const float2 decay = decays[i % GATES];
                    EACH_VECTOR {
                        const int element = at + i * V + 16 * n, valid = VALID(V, first + n);
                        const float16 s = LD16_STATE(fresh, element, valid);
                        ST16(state, element, valid, s * decay.x + (s * decay.y + key[i] * written[n]));
                    }
                }
            }
        }
    }
    if (HAS(next_cursor) && item.head == 0) STW(next_cursor, span.row, (LDI(cursor, span.row) + 1) % p.slots);
    end_item(PASS &item);
}
