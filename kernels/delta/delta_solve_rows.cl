// Every chunk's triangular system at once (solved.h), where each row of S has its own gate. It also
// writes `faded` and the rows' decays. g is [tokens, Hv, K].
//
// A work-group owns one value head of one chunk, and takes its channels a slice at a time. An invocation
// owns a quad of the slice for tokens j and j + PAIRS, and fades their keys as it passes the later tokens.
//
//   rows  shared, [q or k or decays, CHUNK, QUADS]; before and after that, what the quads of a token join

#include "row_quads.h"
#include "solve.h"

#define QUADS 8
#define SLICES CEIL_DIV(KP, 4 * QUADS)
// Token j meets every token, and token j + PAIRS the second half.
#define MEETINGS (3 * PAIRS)
#define VALID(channel) (KP % (4 * QUADS) == 0 ? 4 : KP - (channel))

INLINE float4 gate_exps(float4 gate) { return make4(gate_exp(gate.x), gate_exp(gate.y), gate_exp(gate.z), gate_exp(gate.w)); }
INLINE float add_dot(float sum, float4 a, float4 b) { return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum)))); }

// Channels and tokens that do not exist repeat the last that does.
INLINE float4 gates_at(CONTEXT Span span, int token, int channel) {
    const int at = ((span.first + min(token, span.count - 1)) * p.heads + HEAD) * K;
    if (ALIGNED != 0) return LD4(g, at + min(channel, K - 4));
    return make4(LD(g, at + min(channel, K - 1)), LD(g, at + min(channel + 1, K - 1)), LD(g, at + min(channel + 2, K - 1)),
                 LD(g, at + min(channel + 3, K - 1)));
}

// The largest gate of a token, from those that its invocations have put in `rows`.
INLINE float largest_gate(CONTEXT Span span, int token) {
    return token < span.count ? floor_gate(max4(fmax(rows[2 * token], rows[2 * token + 1]))) : 0.0f;
}

INLINE void store_faded(CONTEXT int block, int halves, int token, int channel, float4 value) {
    const int at = ((UNIT * FADED_BLOCKS + block) * CHUNK + token) * KP + channel;
    value *= LIFT;
    const float4 high = make4(leading_bits(value.x), leading_bits(value.y), leading_bits(value.z), leading_bits(value.w));
    ST_QUAD(faded, at, VALID(channel), halves > 1 ? high : value);
    if (halves > 1) ST_QUAD(faded, at + CHUNK * KP, VALID(channel), value - high);
}

// Each row's decay over the chunk. A journal gets the gates on the way.
INLINE void store_decays(CONTEXT Span span) {
    for (int row = LOCAL_ID; row < 4 * DECAY_QUADS; row += GROUP) {
        float total = 0.0f;
        EACH(t, CHUNK) {
            const float gate = LD(g, ((span.first + min(t, span.count - 1)) * p.heads + HEAD) * K + min(row, K - 1));
            total += t < span.count ? floor_gate(gate) : 0.0f;
            if (HAS(journal) && t < span.count && row < K) ST(journal, later_entry(PASS span, 0, t) + JOURNAL_GATES + HEAD * K + row, gate);
        }
        const float2 decay = decay_of(total);
        const int at = 4 * (UNIT * WEIGHT_QUADS + CHUNK + 1) + row;
        ST(weights, at, BLOCK > 0 ? decay.x + decay.y : decay.x);
        if (BLOCK == 0) ST(weights, at + 4 * DECAY_QUADS, decay.y);
    }
}

#define FETCH_SLICE(channel)                                                         \
    EACH(h, 2) {                                                                     \
        next_q[h] = LD_IN_ROW(prepared, PREPARED_AT(0, j + h * PAIRS), channel, KP); \
        next_k[h] = LD_IN_ROW(prepared, PREPARED_AT(1, j + h * PAIRS), channel, KP); \
        next_g[h] = gates_at(PASS span, j + h * PAIRS, channel);                     \
    }

KERNEL {
    const Span span = load_span(PASS OWN_CHUNK);
    if (span.left == 0) return;
    // Neighbours share a quad, which lets one access to shared memory serve more of them.
    const int quad = LOCAL_ID / 2 % QUADS, j = LOCAL_ID / (2 * QUADS) * 2 + (LOCAL_ID & 1);
    Token token = load_token(PASS span);
    float4 next_q[2], next_k[2], next_g[2];
    FETCH_SLICE(4 * quad)

    float largest[2];
    EACH(h, 2) {
        largest[h] = LOWEST_GATE;
        EACH(slice, SLICES) largest[h] = fmax(largest[h], max4(gates_at(PASS span, j + h * PAIRS, 4 * (slice * QUADS + quad))));
    }
    store_decays(PASS span);
    EACH(h, 2) QUAD_FLOAT(rows, 2 * (j + h * PAIRS), quad) = largest[h];
    BARRIER();
    EACH(h, 2) largest[h] = largest_gate(PASS span, j + h * PAIRS);
    token.gate = largest_gate(PASS span, LOCAL_ID % CHUNK);

    float sums[2 * MEETINGS];  // with keys, and then with queries
    EACH(n, 2 * MEETINGS) sums[n] = 0.0f;
    NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
        const int channel = 4 * (slice * QUADS + quad);
        float4 key[2], until[2];
        BARRIER();
        EACH(h, 2) {
            const int at = (j + h * PAIRS) * QUADS + quad;
            rows[at] = next_q[h];
            rows[CHUNK * QUADS + at] = next_k[h];
            key[h] = next_k[h] * to_float(clamp(VALID(channel), 0, 1));
            rows[2 * CHUNK * QUADS + at] = j + h * PAIRS < span.count ? gate_exps(floor_gates(next_g[h]) - largest[h]) : splat4(1.0f);
            until[h] = splat4(1.0f);
        }
        BARRIER();
        FETCH_SLICE(channel + 4 * QUADS)

        EACH(i, CHUNK) {
            const int at = i * QUADS + quad;
            const float4 other_query = rows[at], other_key = rows[CHUNK * QUADS + at], decay = rows[2 * CHUNK * QUADS + at];
            EACH(h, 2) {
                if (i >= (h + 1) * PAIRS || (i > h * PAIRS && i > j + h * PAIRS)) key[h] *= decay;
                else until[h] *= decay;
                if (i >= h * PAIRS) {
                    sums[h * PAIRS + i] = add_dot(sums[h * PAIRS + i], other_key, key[h]);
                    sums[MEETINGS + h * PAIRS + i] = add_dot(sums[MEETINGS + h * PAIRS + i], other_query, key[h]);
                }
            }
        }
        EACH(h, 2) {
            const int own = j + h * PAIRS, at = own * QUADS + quad;
            store_faded(PASS 0, KEY_BLOCKS, own, channel, rows[CHUNK * QUADS + at] * until[h]);
            store_faded(PASS KEY_BLOCKS, 1, own, channel, rows[at] * until[h]);
            store_faded(PASS KEY_BLOCKS + 1, KEY_BLOCKS, own, channel, key[h]);
        }
    }

    EACH(which, 2) {
        BARRIER();
        EACH(n, MEETINGS) QUAD_FLOAT(rows, 2 * (n * PAIRS + j), quad) = sums[which * MEETINGS + n];
        BARRIER();
        EACH(n, CEIL_DIV(MEETINGS * PAIRS, GROUP)) {
            const int item = n * GROUP + LOCAL_ID;
            if (item < MEETINGS * PAIRS) BLOCK_WORD(3 * which, item / PAIRS, item % PAIRS) = as_uint(sum4(rows[2 * item] + rows[2 * item + 1]));
        }
    }
    solve_heads(PASS span, token);
}
