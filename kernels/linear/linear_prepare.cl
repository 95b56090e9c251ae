// Rounds rows to float16 for linear_matrix, each in the units of its own power of two, so that none overflows.
//
//   x [p.rows, p.depth]     result [p.rows, p.result_stride]: the row, zeros, and its unit as a float32
//
// A team owns a row.

#include "../include/quads.h"
#include "../include/scaling.h"
#include "../include/team.h"

KERNEL {
    const int row = min(GLOBAL_ID / TEAM, p.rows - 1), start = row * p.depth;
    float4 sizes = splat4(0.0f);
    for (int k = 4 * TEAM_LANE; k < p.depth; k += 4 * TEAM) sizes = fmax(sizes, fabs(LD_QUAD(x, start + k, p.depth - k)));
    const float2 size = team_max(fmax(sizes.xy, sizes.zw));
    const float2 scaling = power_scaling(fmax(size.x, size.y), 13);
    if (GLOBAL_ID / TEAM >= p.rows) return;
    for (int k = 4 * TEAM_LANE; k < p.result_stride; k += 4 * TEAM) {
        uint2 words = pack4(TYPE_F16, LD_QUAD(x, start + k, p.depth - k) * scaling.x);
        if (k + 4 == p.result_stride) words.y = as_uint(scaling.y);
        STW2(result, row * p.result_stride + k, words);
    }
}
