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

KERNEL {
    const int heads = p.q_heads + p.k_heads, row = min(GLOBAL_ID / TEAM, p.rows - 1), token = row / heads, head = row % heads;
    const bool is_key = head >= p.q_heads;
    const int start = (is_key ? token * p.k_heads + head - p.q_heads : token * p.q_heads + head) * p.width;
    const int position = LDI(positions, token);
    float2 factors = make2(1.0f, 1.0f);
    if (HAS(q_weight) || HAS(k_weight)) {
        float2 squares = make2(0.0f, 0.0f);
        for (int i = 4 * TEAM_LANE; i < p.width; i += 4 * TEAM) {
            const float4 values = channels(PASS is_key, start, i, p.width - i, false), small = fmax(fabs(values), splat4(1e6f)) * RMS_SHRINK;
            squares += make2(dot(values, values), dot(small, small));
        }
        squares = team_sum(squares);
        if (is_key ? HAS(k_weight) : HAS(q_weight)) factors = rms_factors(squares.x, squares.y, p.width, p.eps);
    }
    if (GLOBAL_ID / TEAM >= p.rows) return;
    for (int first = 4 * TEAM_LANE; first < p.width; first += 4 * TEAM) {
        const float4 own = channels(PASS is_key, start, first, p.width - first, true) * factors.x * factors.y;
        float turned[4];
        EACH(j, 4) turned[j] = part4(own, j);
        if (first < 2 * p.pairs) {
            float4 others = own.yxwz;
            if (p.interleaved == 0 && ALIGNED != 0) {
                others = channels(PASS is_key, start, first + (first < p.pairs ? p.pairs : -p.pairs), 4, true) * factors.x * factors.y;
            }
            EACH(j, 4) if (first + j < 2 * p.pairs) {
                const int i = first + j;
                const bool is_second = p.interleaved != 0 ? (i & 1) != 0 : i >= p.pairs;
                const int pair = p.interleaved != 0 ? i >> 1 : is_second ? i - p.pairs : i;
                float other = part4(others, j);
                if (p.interleaved == 0 && ALIGNED == 0) other = channels(PASS is_key, start, is_second ? pair : i + p.pairs, 1, true).x * factors.x * factors.y;
                const float2 turn = cosine_and_sine(phase_of(position, LD(frequencies, pair))) * p.scale;
                turned[j] = fma(turned[j], turn.x, (is_second ? other : -other) * turn.y);
            }
        }
        const float4 values = make4(turned[0], turned[1], turned[2], turned[3]);
        if (HAS(k) && is_key) ST_QUAD(k_result, start + first, p.width - first, values)
        else ST_QUAD(q_result, start + first, p.width - first, values)
    }
}
