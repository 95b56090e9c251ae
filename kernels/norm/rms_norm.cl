// sum = x + residual;  result = sum / sqrt(mean(sum^2) + eps) * weight * silu(gate),  over each row.
//
//   x, residual, gate, result, sum  [p.rows, p.width]      weight [p.width]
//
// Within each p.heads rows, row h goes to row h % p.interleave * (p.heads / p.interleave) + h / p.interleave
// of result. A team owns a row.

#include "../include/activations.h"
#include "../include/quads.h"
#include "../include/rms.h"
#include "../include/team.h"

INLINE float4 summed(CONTEXT int at, int left) {
    return HAS(residual) ? LD_QUAD(x, at, left) + LD_QUAD(residual, at, left) : LD_QUAD(x, at, left);
}

KERNEL {
    const int row = min(GLOBAL_ID / TEAM, p.rows - 1), start = row * p.width;
    float2 squares = make2(0.0f, 0.0f);
    for (int k = 4 * TEAM_LANE; k < p.width; k += 4 * TEAM) squares += rms_squares(summed(PASS start + k, p.width - k));
    const float2 totals = team_sum(squares);
    if (GLOBAL_ID / TEAM >= p.rows) return;
    const float2 factors = rms_factors(totals.x, totals.y, p.width, p.eps);
    const int head = row % p.heads, place = row - head + head % p.interleave * (p.heads / p.interleave) + head / p.interleave;
    for (int k = 4 * TEAM_LANE; k < p.width; k += 4 * TEAM) {
        const int left = p.width - k;
        float4 values = summed(PASS start + k, left);
        if (HAS(sum)) ST_QUAD(sum, start + k, left, values);
        values = values * factors.x * factors.y;
        if (HAS(weight)) values *= LD_QUAD(weight, k, left);
        if (HAS(gate)) {
            const float4 z = LD_QUAD(gate, start + k, left);
            values *= z * logistic4(z);
        }
        ST_QUAD(result, place * p.width + k, left, values);
    }
}
