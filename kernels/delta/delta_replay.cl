// Replays a span of the journal into S. A block of tokens acts as
//   S = exp(G_last) S + sum over t of exp(G_last - G_t) k_t (x) w_t
// where w is what each token wrote and G the running sum of its gates, for a head or for each row.
//
//   journal as in journal.h;  state, initial [slots, Hv, K, V] as in state_source.h
//   conv_state [rows, channels, W - 1], if given, gets the inputs that lie before the span's end. Without
//              p.fresh it is moved on in place, like `state`, and the journal has only the span's own.
//
// A span has p.span_groups work-groups. In the first p.state_groups of them an invocation owns 4 x 4
// elements of S, or on a CPU a whole head. In the others it owns a channel, or on a CPU 1024.

#include "../include/gates.h"
#include "../include/journal.h"
#include "../include/quads.h"
#include "state_source.h"

// For the dither (gates.h): the bits of one element of the span's first key.
INLINE uint key_bits(CONTEXT Span span, int key_at) {
    return span.count > 0 ? LDB(journal, journal_entry(PASS span, 0) + key_at) : 0u;
}

#ifdef HAS_CPU
#include "../include/vectors.h"

#define BLOCK 8  // one vector of w for each token must stay in registers
#define OWN_CHANNELS 1024

INLINE void replay(CONTEXT Span span, int head) {
    const int first = (span.row * p.heads + head) * K * V, key_at = head / (p.heads / p.key_heads) * K;
    uint own_bits = key_bits(PASS span, key_at);
    NO_UNROLL for (int row = 0; row < K; row++) {
        const int at = first + row * V;
        own_bits += sum_of_bits16(STARTS_FRESH(span) && HAS(initial) ? LD16(initial, at, VALID(V, 0)) : LD16(state, at, VALID(V, 0)));
    }
    for (int done = 0; done < max(1, span.count); done += BLOCK) {
        const int count = min(BLOCK, span.count - done);
        const bool fresh = done == 0 && STARTS_FRESH(span);
        float keys[BLOCK][K], since[GATES], weights[GATES];
        int entries[BLOCK];
        for (int i = 0; i < GATES; i++) since[i] = 0.0f;
        NO_UNROLL for (int t = BLOCK - 1; t >= 0; t--) {
            const int entry = entries[t] = journal_entry(PASS span, done + t);
            // Subnormal products are slow on many CPUs, and nothing next to the newest token.
            for (int i = 0; i < GATES; i++) weights[i] = since[i] < -69.0f ? 0.0f : gate_exp(since[i]);
            for (int i = 0; i < K; i++) keys[t][i] = t < count ? LD(journal, entry + key_at + i) * weights[i % GATES] : 0.0f;
            for (int i = 0; i < GATES && t < count; i++) since[i] += floor_gate(LD(journal, entry + JOURNAL_GATES + head * GATES + i));
        }
        float2 decays[GATES];
        float dithers[GATES];
        const float dither = dither_of(scrambled(own_bits) + done / BLOCK);
        for (int i = 0; i < GATES; i++) {
            decays[i] = decay_of(since[i] < -69.0f ? LOWEST_GATE : since[i]);
            dithers[i] = dither_if_faint(decays[i].y, dither);
        }
        NO_UNROLL for (int n = 0; n < CEIL_DIV(V, 16); n++) {
            float16 w[BLOCK];
            EACH(t, BLOCK) w[t] = t < count ? LD16(journal, entries[t] + JOURNAL_WRITTEN + head * V + 16 * n, VALID(V, n)) : (float16)(0.0f);
            _Pragma("unroll 2") for (int row = 0; row < K; row++) {
                const int at = first + row * V + 16 * n;
                const float16 s = fresh && HAS(initial) ? LD16(initial, at, VALID(V, n)) : LD16(state, at, VALID(V, n));
                float16 sum = s * decays[row % GATES].y + leading_power16(s) * dithers[row % GATES];
                EACH(t, BLOCK) sum += keys[t][row] * w[t];
                ST16(state, at, VALID(V, n), count > 0 ? s * decays[row % GATES].x + sum : s);
            }
        }
    }
}
#else
#define BLOCK 8  // whose loads are in flight together
#define OWN_CHANNELS 1

INLINE void replay(CONTEXT Span span, int item) {
    const int columns = CEIL_DIV(V, 4), rows = CEIL_DIV(K, 4);
    const int column = item % columns * 4, row = item / columns % rows * 4, head = item / columns / rows;
    if (head >= p.heads) return;
    const int first = ((span.row * p.heads + head) * K + row) * V + column;
    const int key_at = head / (p.heads / p.key_heads) * K + row, gate_at = JOURNAL_GATES + head * GATES;
    float4 s[4];
    EACH(r, 4) s[r] = LD_STATE_QUAD(STARTS_FRESH(span), first + r * V, row + r < K ? V - column : 0);
    uint own_bits = key_bits(PASS span, key_at);
    EACH(r, 4) own_bits += sum_of_bits(s[r]);
    NO_UNROLL for (int done = 0; done < span.count; done += BLOCK) {
        float4 sums[4], since = splat4(0.0f);
        EACH(r, 4) sums[r] = splat4(0.0f);
        EACH(back, BLOCK) {
            // Tokens past the end repeat the last, with no weight.
            const int t = done + BLOCK - 1 - back, entry = journal_entry(PASS span, min(t, span.count - 1));
            const float4 w = LD_QUAD(journal, entry + JOURNAL_WRITTEN + head * V + column, V - column);
            const float4 gate = GATES > 1 ? LD_QUAD(journal, entry + gate_at + row, K - row) : splat4(LD(journal, entry + gate_at));
            const float4 key = LD_QUAD(journal, entry + key_at, K - row);
            const float live = t < span.count ? 1.0f : 0.0f;
            EACH(r, 4) sums[r] = fma(splat4(part4(key, r) * live * gate_exp(part4(since, r))), w, sums[r]);
            since += live * floor_gates(gate);
        }
        const float dither = dither_of(scrambled(own_bits) + to_uint(done / BLOCK));
        EACH(r, 4) s[r] = decayed_with_dither(s[r], decay_of(part4(since, r)), sums[r], dither);
    }
    EACH(r, 4) ST_QUAD(state, first + r * V, row + r < K ? V - column : 0, s[r]);
}
#endif

KERNEL {
    const Span span = load_span(PASS GROUP_ID / p.span_groups);
    const int group = GROUP_ID % p.span_groups;
    if (span.left == 0) return;
    if (group < p.state_groups) {
        replay(PASS span, group * GROUP + LOCAL_ID);
    } else if (HAS(conv_state) && span.after == 0) {
        const int first = ((group - p.state_groups) * GROUP + LOCAL_ID) * OWN_CHANNELS;
        EACH(i, W - 1) {
            const int t = span.count + i - (W - 1), inputs = journal_entry(PASS span, t) + JOURNAL_INPUTS;
            const bool is_in_state = p.fresh == 0 && span.before + t < 0;
            for (int channel = first; channel < min(p.channels, first + OWN_CHANNELS); channel++) {
                const int at = (span.past_row * p.channels + channel) * (W - 1) + i;
                ST(conv_state, at, is_in_state ? LD(conv_state, at + span.before + span.count) : LD(journal, inputs + channel));
            }
        }
    }
}
