// Chooses each token's p.top experts, those with the largest logits; of equal ones the first. Their shares are
// a softmax over all experts or, with p.normalize, over the chosen ones.
//
//   logits [tokens, p.experts]     shares [tokens, p.top]
//   chosen [tokens * p.top, 2]: an expert and this row's own number, which makes it linear.h's `routes`
//
// A work-group owns a token. An expert's rank is the number of those before it, so ranks never clash.

#include "../include/team.h"

#define AT_ONCE 16  // keys whose loads are in flight together

// Integers in the order of the floats. NaN comes first, and spoils the token's shares.
INLINE uint rank_key(float logit) {
    const uint bits = as_uint(logit), size = bits & 0x7fffffffu;
    return size > 0x7f800000u ? 0xffffffffu : bits > 0x80000000u ? ~bits : size | 0x80000000u;
}

KERNEL {
    const int start = GROUP_ID * p.experts;
    float largest = -3.4028234e38f;
    for (int e = LOCAL_ID; e < p.experts; e += GROUP) {
        keys[e] = rank_key(LD(logits, start + e));
        largest = fmax(largest, LD(logits, start + e));
    }
    for (int e = p.experts + LOCAL_ID; e < (p.experts + AT_ONCE - 1) / AT_ONCE * AT_ONCE; e += GROUP) keys[e] = 0u;
    BARRIER();
    largest = team_max(make2(largest, 0.0f)).x;
    float2 sums = make2(0.0f, 0.0f);  // over all, and over the chosen
    for (int e = LOCAL_ID; e < p.experts; e += GROUP) {
        const uint own = keys[e];
        int rank = 0;
        for (int first = 0; first < p.experts && (GROUP > 1 || rank < p.top); first += AT_ONCE) EACH(i, AT_ONCE) {
            const uint other = keys[first + i];
            rank += other > own || (other == own && first + i < e) ? 1 : 0;
        }
        const float weight = exp(LD(logits, start + e) - largest);
        sums += make2(weight, rank < p.top ? weight : 0.0f);
        if (rank < p.top) winners[rank] = e;
    }
    BARRIER();
    sums = team_sum(sums);
    for (int rank = LOCAL_ID; rank < p.top; rank += GROUP) {
        const int e = winners[rank], row = GROUP_ID * p.top + rank;
        STW2(chosen, 2 * row, make_uint2(to_uint(e), to_uint(row)));
        ST(shares, row, exp(LD(logits, start + e) - largest) / (p.normalize != 0 ? sums.y : sums.x));
    }
}
