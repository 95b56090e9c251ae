// Rotates pairs of each head's first 2 * p.pairs channels by position * frequency, and scales them by
// p.scale. Pair i is channels i and i + p.pairs, or with p.interleaved 2 i and 2 i + 1. With a weight,
// the head first goes through an RMS norm.
//
//   q, q_result [tokens, p.q_heads, p.width]      k, k_result [tokens, p.k_heads, p.width]
//   positions [tokens]     frequencies [p.pairs]     q_weight, k_weight [p.width]
//
// A team owns a head of q or of k, which waits in the shared array `heads`, of QUADS quads for each team.

#include "../include/quads.h"
#include "../include/rms.h"
#include "../include/team.h"

#ifdef GLSL
// By halves, since umulExtended becomes a slow call in Metal.
uint mul_hi(uint a, uint b) {
    const uint middle = (a >> 16) * (b & 0xffffu) + ((a & 0xffffu) * (b & 0xffffu) >> 16);
    return (a >> 16) * (b >> 16) + (middle >> 16) + ((a & 0xffffu) * (b >> 16) + (middle & 0xffffu) >> 16);
}
#endif

// position * frequency / (2 pi) modulo 1, in units of 2^-32. A float32 product is far off at large positions.
INLINE uint phase_of(int position, float frequency) {
    const uint bits = as_uint(frequency), mantissa = bits << 8 | 0x80000000u, steps = to_uint(position);
    // mantissa * 2^64 / (2 pi), without its last 32 bits
    const uint carried = mul_hi(mantissa, 0x9391054au), low = mantissa * 0x28be60dbu + carried;
    const uint high = mul_hi(mantissa, 0x28be60dbu) + (low < carried ? 1u : 0u);
    // Shifted to where the frequency's exponent puts it, that is the turn of one step in units of 2^-64.
    const int shift = 126 - to_int(bits >> 23 & 255u);
    uint2 turn = make_uint2(low, high);
    if (shift >= 32) turn = make_uint2(shift < 64 ? high >> (shift - 32) : 0u, 0u);
    else if (shift > 0) turn = make_uint2(low >> shift | high << (32 - shift), high >> shift);
    else if (shift < 0) turn = make_uint2(low << min(-shift, 31), high << min(-shift, 31) | low >> max(32 + shift, 1));
    // As `steps`, a negative position is 2^32 too large.
    const uint phase = steps * turn.y + mul_hi(steps, turn.x) - (position < 0 ? turn.x : 0u);
    return frequency < 0.0f ? 0u - phase : phase;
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

KERNEL {
    const int count = p.q_heads + p.k_heads, row = min(GLOBAL_ID / TEAM, p.rows - 1), token = row / count, head = row % count;
    const bool is_key = head >= p.q_heads;
    const int start = (is_key ? token * p.k_heads + head - p.q_heads : token * p.q_heads + head) * p.width;
    const int position = LDI(positions, token), own = LOCAL_ID / TEAM * QUADS;
    float frequency = LD(frequencies, min(TEAM_LANE, p.pairs - 1));
    float2 squares = make2(0.0f, 0.0f), factors = make2(1.0f, 1.0f);
    NO_UNROLL for (int i = 4 * TEAM_LANE; i < p.width; i += 4 * TEAM) {
        float4 values, weights = splat4(1.0f);
        if (HAS(k) && is_key) {
            values = LD_QUAD(k, start + i, p.width - i);
            if (HAS(k_weight)) weights = LD_QUAD(k_weight, i, p.width - i);
        } else {
            values = LD_QUAD(q, start + i, p.width - i);
            if (HAS(q_weight)) weights = LD_QUAD(q_weight, i, p.width - i);
        }
        squares += rms_squares(values);
        heads[own + i / 4] = values * weights;
    }
    BARRIER();
    NO_UNROLL for (int pair = TEAM_LANE; pair < p.pairs; pair += TEAM) {
        if (pair >= TEAM) frequency = LD(frequencies, pair);
        const int first = p.interleaved != 0 ? 2 * pair : pair, second = first + (p.interleaved != 0 ? 1 : p.pairs);
        const float2 turn = cosine_and_sine(phase_of(position, frequency)) * p.scale;
        const float a = QUAD_FLOAT(heads, own, first), b = QUAD_FLOAT(heads, own, second);
        QUAD_FLOAT(heads, own, first) = fma(a, turn.x, -b * turn.y);
        QUAD_FLOAT(heads, own, second) = fma(b, turn.x, a * turn.y);
    }
    if (HAS(q_weight) || HAS(k_weight)) {
        squares = team_sum(squares);
        if (is_key ? HAS(k_weight) : HAS(q_weight)) factors = rms_factors(squares.x, squares.y, p.width, p.eps);
    }
    BARRIER();
    NO_UNROLL for (int i = 4 * TEAM_LANE; i < p.width && GLOBAL_ID / TEAM < p.rows; i += 4 * TEAM) {
        const float4 values = heads[own + i / 4] * factors.x * factors.y;
        if (HAS(k) && is_key) ST_QUAD(k_result, start + i, p.width - i, values)
        else ST_QUAD(q_result, start + i, p.width - i, values)
    }
    BARRIER();  // without it, PoCL also runs the loop above in lanes that are past the head's end
}
