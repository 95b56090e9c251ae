// Draws a token for each row of scores (sample.h), or -1 if the row has NaN, +inf or nothing finite.
//
// Top-k, top-p and min-p each keep the scores from some threshold up, which a bisection finds without
// sorting; it skips the blocks that lie below. The token is then the largest of score / temperature plus
// Gumbel noise, which is a hash of the token and of the row's three words in `seeds`.
// A work-group owns a row.

#include "../include/activations.h"
#include "../include/team.h"
#include "sample.h"

#define LOWEST (-3.4028234e38f)
#define NEGLIGIBLE (-40.0f)  // in score / temperature: no noise makes up for it

// The four peaks from `first` on that this invocation owns. Loading them together hides their latency.
#define LOAD_PEAKS(first) \
    float4 own_peaks[4];  \
    EACH(j, 4) own_peaks[j] = (first) + j * GROUP < p.blocks ? LD4(peaks, 4 * (GROUP_ID * p.blocks + (first) + j * GROUP)) : splat4(-INFINITE)

// Runs the statement that follows for each `score` of this invocation's blocks that is at least `least`,
// which is finite. A block's scores are read only if it has two of those.
#define EACH_FROM(least)                                                                                      \
    NO_UNROLL for (int first = LOCAL_ID; first < p.blocks; first += 4 * GROUP) {                              \
        LOAD_PEAKS(first);                                                                                    \
        if (fmax(fmax(own_peaks[0].x, own_peaks[1].x), fmax(own_peaks[2].x, own_peaks[3].x)) < (least)) continue; \
        NO_UNROLL for (int j = 0; j < 4; j++) {                                                               \
            const float4 peak = j == 0 ? own_peaks[0] : j == 1 ? own_peaks[1] : j == 2 ? own_peaks[2] : own_peaks[3]; \
            const int block = first + j * GROUP, count = peak.y >= (least) ? BLOCK_QUADS : peak.x >= (least) ? 1 : 0; \
            float4 following = make4(peak.x, -INFINITE, -INFINITE, -INFINITE);                                \
            if (count > 1) following = LD4(scores, GROUP_ID * 64 * p.blocks + TOKEN_AT(block, 0));            \
            NO_UNROLL for (int quad = 0; quad < count; quad++) {                                              \
                const float4 four = following;                                                                \
                if (quad + 1 < count) following = LD4(scores, GROUP_ID * 64 * p.blocks + TOKEN_AT(block, quad + 1)); \
                if (max4(four) >= (least)) NO_UNROLL for (int i = 0; i < 4; i++) {                            \
                    const float score = part4(four, i);                                                       \
                    const int token = count == 1 ? to_int(peak.z) : TOKEN_AT(block, quad) + i;                \
                    if (score >= (least))
#define END_EACH }}}}

// The number of scores from `least` up, and the sum of their weights.
INLINE float2 tally(CONTEXT float least, float top, float temperature) {
    float2 sums = make2(0.0f, 0.0f);
    EACH_FROM(least) sums += make2(1.0f, exp(fmax((score - top) / temperature, -87.0f))); END_EACH
    return team_sum(sums);
}

// Floats as integers of the same order, and back.
INLINE uint ordered(float x) { return as_uint(x) >= 0x80000000u ? ~as_uint(x) : as_uint(x) | 0x80000000u; }
INLINE float unordered(uint key) { return as_float(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

INLINE uint mixed(uint x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

INLINE float gumbel(uint key, int token) {
    const uint bits = mixed(mixed(to_uint(token) ^ key) + mixed(key + 0x9e3779b9u));
    // An exponential variate. Its small values decide the draw, and they are the precise ones.
    const float waited = bits < 0x80000000u ? -log_one_plus((to_float(bits) + 0.5f) * -2.3283064e-10f) : -log((to_float(~bits) + 0.5f) * 2.3283064e-10f);
    return -log(waited);
}

// Keeps the largest value in `best`, and its first token in `winner`.
#define OFFER(value, token)                                                          \
    {                                                                                \
        if ((value) > best || ((value) == best && (token) < winner)) winner = token; \
        best = fmax(best, value);                                                    \
    }

KERNEL {
    const float temperature = SETTING(GROUP_ID, 0), top_k = SETTING(GROUP_ID, 1), top_p = SETTING(GROUP_ID, 2), min_p = SETTING(GROUP_ID, 3);
    float best = -INFINITE, winner = 1e9f;
    NO_UNROLL for (int first = LOCAL_ID; first < p.blocks; first += 4 * GROUP) {
        LOAD_PEAKS(first);
        EACH(j, 4) OFFER(own_peaks[j].x, own_peaks[j].z)
    }
    float top = team_max(make2(best, 0.0f)).x;
    const bool is_sound = is_finite(top), is_random = is_sound && temperature > 1e-30f;
    float least = is_random ? fmax(top + NEGLIGIBLE * temperature, LOWEST) : top;

    // Stage 0 is top-k and stage 1 top-p. Each raises `least` as far as leaves what is `wanted`.
    NO_UNROLL for (int stage = 0; stage < 2; stage++) {
        const bool is_set = is_random && (stage == 0 ? top_k >= 1.0f : top_p < 1.0f);
        float wanted = top_k, high = unordered(ordered(top) + 1u), kept = 1e9f, above = 0.0f, gap = temperature;
        // Top-p first needs the whole weight. Then the search goes down from the top in doubling steps, until it
        // has enough; from there it halves the interval, at last by its bits, until one score lies in it.
        NO_UNROLL for (int turn = -stage; is_set && kept - above > 1.0f && ordered(high) - ordered(least) > 1u; turn++) {
            float trial = turn < 16 ? fmax(top - gap, 0.5f * least + 0.5f * high) : least;
            if (!(trial > least && trial < high)) trial = unordered(ordered(least) + (ordered(high) - ordered(least)) / 2u);
            const float2 sums = tally(PASS turn < 0 ? least : trial, top, temperature);
            if (turn < 0) {
                wanted = fmax(top_p * sums.y, 0.5f);
                kept = sums.x;
            } else if ((stage == 0 ? sums.x : sums.y) >= wanted) {
                least = trial;
                kept = sums.x;
                if (stage == 0 && kept == wanted) above = kept;
            } else {
                high = trial;
                above = sums.x;
                gap *= 2.0f;
            }
        }
    }
    if (is_random) {
        if (min_p > 0.0f) least = fmin(top, fmax(least, top + temperature * log(min_p)));
        const int at = GROUP_ID * 3;
        const uint key = mixed(mixed(mixed(LDW(seeds, at) ^ 0x9e3779b9u) ^ LDW(seeds, at + 1)) ^ LDW(seeds, at + 2));
        best = LOWEST;
        EACH_FROM(least) {
            const float value = (score - top) / temperature + gumbel(key, token);
            OFFER(value, to_float(token))
        } END_EACH
    }
    top = team_max(make2(best, 0.0f)).x;
    winner = -team_max(make2(best == top ? -winner : -1e9f, 0.0f)).x;
    if (LOCAL_ID == 0) STW(result, GROUP_ID, to_uint(is_sound ? to_int(winner) : -1));
}
