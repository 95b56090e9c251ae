// Rotates pairs of each head's first 2 * p.pairs channels by position * frequency, and scales them by
// p.scale. Pair i is channels i and i + p.pairs, or with p.interleaved 2 i and 2 i + 1. With a weight,
// the head first goes through an RMS norm.
//
//   q, q_result [tokens, p.q_heads, p.width]      k, k_result [tokens, p.k_heads, p.width]
//   positions [tokens]     frequencies [p.pairs]     q_weight, k_weight [p.width]
//
// A team owns a head of q or of k.

#include "../include/quads.h"
#include "../include/rms.h"
#include "../include/team.h"

#ifdef GLSL
uint mul_hi(uint a, uint b) {
    uint high, low;
    umulExtended(a, b, high, low);
    return high;
}
#endif

// position * frequency / (2 pi) modulo 1, in units of 2^-32. A float32 product is far off at large positions.
INLINE uint phase_of(int position, float frequency) {
    const uint bits = as_uint(frequency), mantissa = bits << 8 | 0x80000000u, steps = position < 0 ? 0u - to_uint(position) : to_uint(position);
    // mantissa * 2^64 / (2 pi), without its last 32 bits
    const uint carried = mul_hi(mantissa, 0x9391054au), low = mantissa * 0x28be60dbu + carried;
    const uint high = mul_hi(mantissa, 0x28be60dbu) + (low < carried ? 1u : 0u);
    // Shifted to where the frequency's exponent puts it, that is the turn of one step in units of 2^-64.
    const int shift = 126 - to_int(bits >> 23 & 255u);
    uint2 turn = make_uint2(low, high);
    if (shift >= 32) turn = make_uint2(shift < 64 ? high >> (shift - 32) : 0u, 0u);
    else if (shift > 0) turn = make_uint2(low >> shift | high << (32 - shift), high >> shift);
    else if (shift < 0) turn = make_uint2(low << min(-shift, 31), high << min(-shift, 31) | low >> max(32 + shift, 1));
    const uint phase = steps * turn.y + mul_hi(steps, turn.x);
    return (position < 0) != (frequency < 0.0f) ? 0u - phase : phase;
}

// Vulkan's own are good to only 11 bits.
INLINE float2 cosine_and_sine(uint phase) {
    const uint quarter = (phase + 0x20000000u) >> 30;
    const float x = to_float(to_int(phase - (quarter << 30))) * 1.4629180792671596e-9f, s = x * x;
    const float sine = x + x * s * (-1.0f / 6.0f + s * (1.0f / 120.0f + s * (-1.0f / 5040.0f + s * (1.0f / 362880.0f))));
    const float cosine = 1.0f + s * (-0.5f + s * (1.0f / 24.0f + s * (-1.0f / 720.0f + s * (1.0f / 40320.0f))));
    const float2 turned = (quarter & 1u) != 0u ? make2(-sine, cosine) : make2(cosine, sine);
    return (quarter & 2u) != 0u ? -turned : turned;
}

// Channels i to i + 3 of a head, times the norm's weight if `weighted`.
INLINE float4 channels(CONTEXT bool is_key, int start, int i, int left, bool weighted) {
    if (HAS(k) && is_key) {
        return HAS(k_weight) && weighted ? LD_QUAD(k, start + i, left) * LD_QUAD(k_weight, i, left) : LD_QUAD(k, start + i, left);
    }
    return HAS(q_weight) && weighted ? LD_QUAD(q, start + i, left) * LD_QUAD(q_weight, i, left) : LD_QUAD(q, start + i, left);
}

// Channels `first` to `first` + 3 of the result, but for the norm's factor.
INLINE float4 rotated(CONTEXT bool is_key, int start, int first, int position) {
    const float4 own = channels(PASS is_key, start, first, p.width - first, true);
    if (first >= 2 * p.pairs) return own;
    float4 others = own.yxwz;
    if (p.interleaved == 0 && ALIGNED != 0) others = channels(PASS is_key, start, first + (first < p.pairs ? p.pairs : -p.pairs), 4, true);
    float rates[4], turned[4];
#define IS_SECOND(i) (p.interleaved != 0 ? ((i) & 1) != 0 : (i) >= p.pairs)
#define PAIR_OF(i) min(p.interleaved != 0 ? (i) >> 1 : IS_SECOND(i) ? (i) - p.pairs : (i), p.pairs - 1)
    EACH(j, 4) rates[j] = LD(frequencies, PAIR_OF(first + j));
    EACH(j, 4) {
        const int i = first + j;
        float other = part4(others, j);
        if (p.interleaved == 0 && ALIGNED == 0) other = channels(PASS is_key, start, IS_SECOND(i) ? PAIR_OF(i) : i + p.pairs, 1, true).x;
        const float2 turn = cosine_and_sine(phase_of(position, rates[j])) * p.scale;
        turned[j] = i < 2 * p.pairs ? fma(part4(own, j), turn.x, (IS_SECOND(i) ? other : -other) * turn.y) : part4(own, j);
    }
    return make4(turned[0], turned[1], turned[2], turned[3]);
}

KERNEL {
    const int heads = p.q_heads + p.k_heads, row = min(GLOBAL_ID / TEAM, p.rows - 1), token = row / heads, head = row % heads;
    const bool is_key = head >= p.q_heads;
    const int start = (is_key ? token * p.k_heads + head - p.q_heads : token * p.q_heads + head) * p.width;
    const int position = LDI(positions, token);
    // On a GPU an invocation has just this quad, and all its loads wait together.
    float4 values = rotated(PASS is_key, start, 4 * TEAM_LANE, position);
    float2 factors = make2(1.0f, 1.0f);
    if (HAS(q_weight) || HAS(k_weight)) {
        float2 squares = make2(0.0f, 0.0f);
        for (int i = 4 * TEAM_LANE; i < p.width; i += 4 * TEAM) squares += rms_squares(channels(PASS is_key, start, i, p.width - i, false));
        squares = team_sum(squares);
        if (is_key ? HAS(k_weight) : HAS(q_weight)) factors = rms_factors(squares.x, squares.y, p.width, p.eps);
    }
    if (GLOBAL_ID / TEAM >= p.rows) return;
    NO_UNROLL for (int first = 4 * TEAM_LANE; first < p.width; first += 4 * TEAM) {
        if (first >= 4 * TEAM) values = rotated(PASS is_key, start, first, position);
        if (HAS(k) && is_key) ST_QUAD(k_result, start + first, p.width - first, values * factors.x * factors.y)
        else ST_QUAD(q_result, start + first, p.width - first, values * factors.x * factors.y)
    }
}
