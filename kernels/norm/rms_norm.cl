// sum = x + residual;  result = sum / sqrt(mean(sum^2) + eps) * weight * silu(gate),  over each row.
// With GATE_FIRST the gate multiplies x instead, and with RESIDUAL_LAST the residual is added to the result.
//
//   x, residual, gate, result, sum  [p.rows, p.width]      weight [p.weights, p.width], whose rows take turns
//
// Within each p.heads rows, row h goes to row h % p.interleave * (p.heads / p.interleave) + h / p.interleave
// of result. A team owns a row.

#include "../include/activations.h"
#include "../include/quads.h"
#include "../include/rms.h"
#include "../include/team.h"

INLINE float4 opened(CONTEXT int at, int left) { return silu4(LD_QUAD(gate, at, left)); }

INLINE float4 summed(CONTEXT int at, int left) {
    float4 values = LD_QUAD(x, at, left);
    if (HAS(gate) && GATE_FIRST != 0) values *= opened(PASS at, left);
    return HAS(residual) && RESIDUAL_LAST == 0 ? values + LD_QUAD(residual, at, left) : values;
}

KERNEL {
    const int row = min(GLOBAL_ID / TEAM, p.rows - 1), start = row * p.width;
    float2 squares = make2(0.0f, 0.0f);
    for (int k = 4 * TEAM_LANE; k < p.width; k += 4 * TEAM) squares += rms_squares(summed(PASS start + k, p.width - k));
    const float2 totals = team_sum(squares);
    if (GLOBAL_ID / TEAM >= p.rows) return;
    const float2 factors = rms_factors(totals.x, totals.y, p.width, p.eps);
    const int head = row % p.heads, place = row - head + head % p.interleave * (p.heads / p.interleave) + head / p.interleave;
    const int own_weight = head % p.weights * p.width;
    for (int k = 4 * TEAM_LANE; k < p.width; k += 4 * TEAM) {
        const int left = p.width - k;
        float4 values = summed(PASS start + k, left);
        if (HAS(sum)) ST_QUAD(sum, start + k, left, values);
        values = values * factors.x * factors.y;
        if (HAS(weight)) values *= LD_QUAD(weight, own_weight + k, left);
        if (HAS(gate) && GATE_FIRST == 0) values *= opened(PASS start + k, left);
        if (HAS(residual) && RESIDUAL_LAST != 0) values += LD_QUAD(residual, start + k, left);
        ST_QUAD(result, place * p.width + k, left, values);
    }
}
