// Chooses each token's TOP experts, those with the largest merits; of equal ones the first.
//
//   without SIGMOID   merit = logit                   weight = exp(logit)
//   with SIGMOID      merit = sigmoid(logit) + bias   weight = sigmoid(logit)
//
// A share is p.scale times a weight, with NORMALIZE over the sum of the chosen weights. Without it, a softmax
// divides by the sum of all, and a sigmoid by nothing. If the experts are in several EXPERT_GROUPS, only the
// p.top_groups groups whose two best merits have the largest sum take part.
//
//   logits [tokens, p.experts]     bias [p.experts]     shares [tokens, TOP]
//   chosen [tokens * TOP, 2]: an expert and this row's own number, which makes it linear.h's `routes`
//
// A work-group owns a token. An expert's rank is the number of those before it, so ranks never clash.

#include "../include/activations.h"
#include "../include/quads.h"
#include "../include/team.h"

#define AT_ONCE 16  // keys whose loads are in flight together
#define KEY(e) QUAD_WORD(keys, 0, e)

// Integers in the order of the floats, each of which can be raised by 1. NaN comes first, and spoils the token's shares.
INLINE uint rank_key(float merit) {
    const uint bits = as_uint(merit), size = bits & 0x7fffffffu;
    return size > 0x7f800000u ? 0xfffffffeu : bits > 0x80000000u ? ~bits : size | 0x80000000u;
}

INLINE float merit_of_key(uint key) { return as_float(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

INLINE float weight_of(CONTEXT float logit) { return SIGMOID != 0 ? logistic(logit) : exp(logit - chosen_logits[0]); }

// Gives the experts of the other groups the key 0, which is below that of any float.
INLINE void keep_best_groups(CONTEXT_ONLY) {
    const int members = p.experts / EXPERT_GROUPS;
    for (int g = LOCAL_ID; g < EXPERT_GROUPS; g += GROUP) {
        uint best = 0u, second = 0u;
        for (int e = g * members; e < (g + 1) * members; e++) {
            second = max(second, min(best, KEY(e)));
            best = max(best, KEY(e));
        }
        group_keys[g] = rank_key(merit_of_key(best) + merit_of_key(second));
    }
    BARRIER();
    for (int e = LOCAL_ID; e < p.experts; e += GROUP) {
        const int g = e / members;
        const uint own = group_keys[g];
        int rank = 0;
        for (int other = 0; other < EXPERT_GROUPS; other++) rank += group_keys[other] > own || (group_keys[other] == own && other < g) ? 1 : 0;
        if (rank >= p.top_groups) KEY(e) = 0u;
    }
    BARRIER();
}

// The number of experts that come before expert e. A CPU stops counting at TOP.
INLINE int rank_of(CONTEXT int e) {
    const uint own = KEY(e);
    int rank = 0;
    for (int first = 0; first < p.experts && (GROUP > 1 || rank < TOP); first += AT_ONCE) EACH(quad, AT_ONCE / 4) {
        const uint4 others = keys[first / 4 + quad];
        EACH(i, 4) rank += word_of(others, i) + (first + 4 * quad + i < e ? 1u : 0u) > own ? 1 : 0;
    }
    return rank;
}

// The whole group makes the call.
INLINE float divisor_of_shares(CONTEXT_ONLY) {
    float sum = 0.0f;
    if (NORMALIZE != 0) {
        EACH(rank, TOP) sum += weight_of(PASS chosen_logits[rank]);
        return SIGMOID != 0 ? sum + p.eps : sum;
    }
    if (SIGMOID != 0) return 1.0f;
    for (int e = LOCAL_ID; e < p.experts; e += GROUP) sum += weight_of(PASS merit_of_key(KEY(e)));
    return team_sum(make2(sum, 0.0f)).x;
}

KERNEL {
    const int start = GROUP_ID * p.experts;
    for (int e = LOCAL_ID; e < CEIL_DIV(p.experts, AT_ONCE) * AT_ONCE; e += GROUP) {
        const int known = min(e, p.experts - 1);
        const float logit = LD(logits, start + known);
        KEY(e) = e == known ? rank_key(SIGMOID != 0 ? logistic(logit) + (HAS(bias) ? LD(bias, known) : 0.0f) : logit) : 0u;
    }
    BARRIER();
    if (EXPERT_GROUPS > 1) keep_best_groups(PASS_ONLY);
    // All take as many rounds, since PoCL puts barriers of its own into the loop of rank_of.
    for (int first = 0; first < p.experts; first += GROUP) {
        const int e = first + LOCAL_ID, rank = rank_of(PASS min(e, p.experts - 1)), row = GROUP_ID * TOP + rank;
        if (e < p.experts && rank < TOP) {
            STW2(chosen, 2 * row, make_uint2(to_uint(e), to_uint(row)));
            chosen_logits[rank] = SIGMOID != 0 ? LD(logits, start + e) : merit_of_key(KEY(e));
        }
    }
    BARRIER();

    const float divisor = divisor_of_shares(PASS_ONLY);
    for (int rank = LOCAL_ID; rank < TOP; rank += GROUP) ST(shares, GROUP_ID * TOP + rank, p.scale * weight_of(PASS chosen_logits[rank]) / divisor);
    BARRIER();  // without it, PoCL also runs the loop above in invocations that are past TOP
}
