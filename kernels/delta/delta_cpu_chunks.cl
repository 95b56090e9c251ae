// The whole delta layer on a CPU, CHUNK tokens at a time, which takes three multiply-adds for each
// element of S and token. Buffers are as in delta_cpu.h and delta_recurrent.cl. With
// D[i,j] = exp(G_i - G_j):
//   w_i = beta_i (v_i - exp(G_i) k_i S - sum over j < i of D[i,j] (k_i . k_j) w_j)
//   out_i = scale (exp(G_i) q_i S + sum over j <= i of D[i,j] (q_i . k_j) w_j)
//   S = exp(G_last) S + sum over j of D[last,j] k_j (x) w_j
// A work-group is one work-item, which owns HEADS heads over one span. It keeps S as strips of 16
// columns, each contiguous and small enough to stay in the first-level cache through a chunk.

#include "delta_cpu.h"

#ifdef __AVX512F__
#define CHUNK 8  // one sum for each token must stay in registers
#else
#define CHUNK 4
#endif

typedef union {
    float16 vectors[CHUNK][VECTORS];
    float lanes[CHUNK][16 * VECTORS];
} Tokens;

// sums[i] = the strip's product with token i's q (part 0) or k (part 1).
INLINE void project(const Tokens* tokens, int part, const float16* strip, bool is_zero, float16* sums) {
    UNROLL for (int i = 0; i < CHUNK; i++) sums[i] = 0.0f;
    if (is_zero) {  // the product is zero too, or NaN for a token that is not finite
        NO_UNROLL for (int n = 0; n < KEY_VECTORS; n++) {
            UNROLL for (int i = 0; i < CHUNK; i++) sums[i] += 0.0f * tokens->vectors[i][part * KEY_VECTORS + n];
        }
        UNROLL for (int i = 0; i < CHUNK; i++) sums[i] = sum16(sums[i]);
        return;
    }
    _Pragma("unroll 2") for (int row = 0; row < K; row++) {
        UNROLL for (int i = 0; i < CHUNK; i++) sums[i] += tokens->lanes[i][16 * part * KEY_VECTORS + row] * strip[row];
    }
}

KERNEL {
    Item item;
    if (!begin_item(PASS &item)) return;
    const Span span = item.span;
    const int first_element = (span.row * p.heads + item.head) * K * V;
    float16 s[HEADS][VALUE_VECTORS][K + 1];  // a power of two would put all strips in the same cache sets
    NO_UNROLL for (int row = 0; row < HEADS * K; row++) {
        for (int n = 0; n < VALUE_VECTORS; n++) {
            s[row / K][n][row % K] = LD16_STATE(STARTS_FRESH(span), first_element + row * V + 16 * n, VALID(V, n));
        }
    }

    for (int done = 0; done < span.count; done += CHUNK) {
        const int count = min(CHUNK, span.count - done);
        const bool is_zero = done == 0 && STARTS_FRESH(span) && !HAS(initial);
        Tokens tokens;
        NO_UNROLL for (int i = 0; i < CHUNK; i++) {
            if (i < count) fetch_token(PASS &item, done + i, tokens.vectors[i]);
            else for (int n = 0; n < VECTORS; n++) tokens.vectors[i][n] = 0.0f;
        }
        float key_key[CHUNK][CHUNK], query_key[CHUNK][CHUNK];
        NO_UNROLL for (int i = 0; i < CHUNK; i++) {
            NO_UNROLL for (int j = 0; j <= i; j++) {
                float16 by_key = 0.0f, by_query = 0.0f;
                UNROLL for (int n = 0; n < KEY_VECTORS; n++) {
                    by_key += tokens.vectors[i][KEY_VECTORS + n] * tokens.vectors[j][KEY_VECTORS + n];
                    by_query += tokens.vectors[i][n] * tokens.vectors[j][KEY_VECTORS + n];
                }
                key_key[i][j] = sum16(by_key);
                query_key[i][j] = sum16(by_query);
            }
        }

        NO_UNROLL for (int h = 0; h < HEADS; h++) {
            const int head = item.head + h;
            float strength[CHUNK], until[CHUNK], since[CHUNK], A[CHUNK][CHUNK], P[CHUNK][CHUNK], total = 0.0f;
            NO_UNROLL for (int i = 0; i < CHUNK; i++) {
                const int token = span.first + done + i;
                const float gate = i < count && HAS(g) ? floor_gate(LD(g, token * p.heads + head)) : 0.0f;
                const float2 parts = decay_of(gate);
                const float decay = parts.x + parts.y;
                strength[i] = i >= count ? 0.0f : HAS(beta) ? LD(beta, token * p.heads + head) : 1.0f;
                total += gate;
                until[i] = i > 0 ? until[i - 1] * decay : decay;
                // Subnormal products are slow on many CPUs, and nothing next to the newest token.
                if (until[i] < 1e-30f) until[i] = 0.0f;
                for (int j = 0; j <= i; j++) {
                    since[j] = j == i ? 1.0f : since[j] * decay < 1e-30f ? 0.0f : since[j] * decay;
                    A[i][j] = DELTA ? key_key[i][j] * since[j] : 0.0f;
                    P[i][j] = query_key[i][j] * since[j];
                }
            }
            const float2 decay = decay_of(total < -69.0f ? LOWEST_GATE : total);

            NO_UNROLL for (int n = 0; n < VALUE_VECTORS; n++) {
                float16* strip = s[h][n];
                float16 w[CHUNK], sums[CHUNK];
                if (DELTA) project(&tokens, 1, strip, is_zero, sums);
                UNROLL for (int i = 0; i < CHUNK; i++) {
                    w[i] = tokens.vectors[i][VALUE_VECTOR(h, n)];
                    if (DELTA) w[i] -= until[i] * sums[i];
                    UNROLL for (int j = 0; j < i * DELTA; j++) w[i] -= A[i][j] * w[j];
                    w[i] *= strength[i];
                }
                project(&tokens, 0, strip, is_zero, sums);
                UNROLL for (int i = 0; i < CHUNK; i++) {
                    sums[i] *= until[i];
                    UNROLL for (int j = 0; j <= i; j++) sums[i] += P[i][j] * w[j];
                    const int at = ((span.first + done + i) * p.heads + head) * V + 16 * n;
                    sums[i] *= p.scale;
                    if (HAS(skip)) sums[i] += LD(skip, head) * tokens.vectors[i][VALUE_VECTOR(h, n)];
                    if (i < count) ST16(result, at, VALID(V, n), sums[i]);
                }
                UNROLL for (int i = 0; i < CHUNK; i++) w[i] *= since[i];
                _Pragma("unroll 4") for (int row = 0; row < K; row++) {
                    float16 sum = strip[row] * decay.y;
                    UNROLL for (int i = 0; i < CHUNK; i++) sum += tokens.lanes[i][16 * KEY_VECTORS + row] * w[i];
                    strip[row] = strip[row] * decay.x + sum;
                }
            }
        }
    }

    NO_UNROLL for (int row = 0; row < HEADS * K; row++) {
        for (int n = 0; n < VALUE_VECTORS; n++) ST16(state, first_element + row * V + 16 * n, VALID(V, n), s[row / K][n][row % K]);
    }
    end_item(PASS &item);
}
