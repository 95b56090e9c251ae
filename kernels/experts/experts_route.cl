// Chooses each token's p.top experts, those with the largest merits; of equal ones the first.
//
//   without SIGMOID   merit = logit                   weight = exp(logit)
//   with SIGMOID      merit = sigmoid(logit) + bias   weight = sigmoid(logit)
//
// A share is p.scale times a weight, with p.normalize over the sum of the chosen weights. Without it, a softmax
// divides by the sum of all, and a sigmoid by nothing. If the experts are in several EXPERT_GROUPS, only the
// p.top_groups groups whose two best merits have the largest sum take part.
//
//   logits [tokens, p.experts]     bias [p.experts]     shares [tokens, p.top]
//   chosen [tokens * p.top, 2]: an expert and this row's own number, which makes it linear.h's `routes`
//
// A work-group owns a token. An expert's rank is the number of those before it, so ranks never clash.

#include "../include/activations.h"
#include "../include/team.h"

#define AT_ONCE 16  // keys whose loads are in flight together

// Integers in the order of the floats. NaN comes first, and spoils the token's shares.
INLINE uint rank_key(float merit) {
    const uint bits = as_uint(merit), size = bits & 0x7fffffffu;
    return size > 0x7f800000u ? 0xffffffffu : bits > 0x80000000u ? ~bits : size | 0x80000000u;
}

INLINE float merit_of_key(uint key) { return as_float(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

INLINE float weight_of(float logit, float largest) { return SIGMOID != 0 ? logistic(logit) : exp(logit - largest); }

// Gives the experts of the other groups the key 0, which is below that of any float.
INLINE void keep_best_groups(CONTEXT_ONLY) {
    const int members = p.experts / EXPERT_GROUPS;
    for (int g = LOCAL_ID; g < EXPERT_GROUPS; g += GROUP) {
        uint best = 0u, second = 0u;
        for (int e = g * members; e < (g + 1) * members; e++) {
            second = max(second, min(best, keys[e]));
            best = max(best, keys[e]);
        }
        group_keys[g] = rank_key(merit_of_key(best) + merit_of_key(second));
    }
    BARRIER();
    for (int e = LOCAL_ID; e < p.experts; e += GROUP) {
        const int g = e / members;
        const uint own = group_keys[g];
        int rank = 0;
        for (int other = 0; other < EXPERT_GROUPS; other++) rank += group_keys[other] > own || (group_keys[other] == own && other < g) ? 1 : 0;
        if (rank >= p.top_groups) keys[e] = 0u;
    }
    BARRIER();
}

KERNEL {
    const int start = GROUP_ID * p.experts;
    float largest = -3.4028234e38f;
    for (int e = LOCAL_ID; e < p.experts; e += GROUP) {
        const float logit = LD(logits, start + e);
        keys[e] = rank_key(SIGMOID != 0 ? logistic(logit) + (HAS(bias) ? LD(bias, e) : 0.0f) : logit);
        largest = fmax(largest, logit);
    }
    for (int e = p.experts + LOCAL_ID; e < (p.experts + AT_ONCE - 1) / AT_ONCE * AT_ONCE; e += GROUP) keys[e] = 0u;
    BARRIER();
    if (EXPERT_GROUPS > 1) keep_best_groups(PASS_ONLY);
    if (SIGMOID == 0) largest = team_max(make2(largest, 0.0f)).x;
    float2 sums = make2(0.0f, 0.0f);  // over all, and over the chosen
    for (int e = LOCAL_ID; e < p.experts; e += GROUP) {
        const uint own = keys[e];
        int rank = 0;
        for (int first = 0; first < p.experts && (GROUP > 1 || rank < p.top); first += AT_ONCE) EACH(i, AT_ONCE) {
            const uint other = keys[first + i];
            rank += other > own || (other == own && first + i < e) ? 1 : 0;
        }
        const float weight = weight_of(LD(logits, start + e), largest);
        sums += make2(weight, rank < p.top ? weight : 0.0f);
        if (rank < p.top) winners[rank] = e;
    }
    BARRIER();
    sums = team_sum(sums);
    if (SIGMOID != 0) sums = make2(1.0f, sums.y + p.eps);
    for (int rank = LOCAL_ID; rank < p.top; rank += GROUP) {
        const int e = winners[rank], row = GROUP_ID * p.top + rank;
        STW2(chosen, 2 * row, make_uint2(to_uint(e), to_uint(row)));
        ST(shares, row, p.scale * weight_of(LD(logits, start + e), largest) / (p.normalize != 0 ? sums.y : sums.x));
    }
}
