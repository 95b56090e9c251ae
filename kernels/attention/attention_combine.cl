// Ends attention by merging each row's splits, with top = max top_s and w_s = exp(top_s - top):
//   result = sum w_s acc_s / (sum w_s total_s + exp(sink - top))
// `extent` has the first and the end token to merge, and the other buffers are those of softmax.h.
// LANES adjacent invocations own four columns of a row, and each takes every LANES-th split.

#include "softmax.h"

#define TOGETHER 4  // splits whose loads are in flight at once

KERNEL {
    const int item = GLOBAL_ID / LANES, lane = LOCAL_ID % LANES;
    const int row = item / ((DV + 3) / 4), column = item % ((DV + 3) / 4) * 4;
    // There is room for p.rows. The loads need not wait to hear how many of those the call has.
    const int first = LDI(extent, 0) * p.kv_heads * p.share, end = LDI(extent, 1) * p.kv_heads * p.share;
    float top = NO_SCORE, total = 0.0f;
    float4 acc = splat4(0.0f);
    if (row < p.rows) {
        for (int split = lane; split < p.splits; split += TOGETHER * LANES) {
            float4 stats[TOGETHER], parts[TOGETHER];
            EACH(j, TOGETHER) {
                const int at = partial_at(PASS row, min(split + j * LANES, p.splits - 1));
                stats[j] = LD4(partial, at + PARTIAL_STATS);
                parts[j] = LD4(partial, at + column);
            }
            EACH(j, TOGETHER) if (split + j * LANES < p.splits) {
                const float peak = fmax(top, stats[j].x), kept = weight_of(top, peak), weight = weight_of(stats[j].x, peak);
                acc = acc * kept + parts[j] * weight;
                total = total * kept + stats[j].y * weight;
                top = peak;
            }
        }
    }
    if (LANES > 1) {
        sums[LOCAL_ID] = acc;
        lane_stats[LOCAL_ID] = make2(top, total);
        BARRIER();
        if (lane != 0) return;
        for (int i = 1; i < LANES; i++) top = fmax(top, lane_stats[LOCAL_ID + i].x);
        acc = splat4(0.0f);
        total = 0.0f;
        for (int i = 0; i < LANES; i++) {
            const float2 stats = lane_stats[LOCAL_ID + i];
            const float weight = weight_of(stats.x, top);
            acc += sums[LOCAL_ID + i] * weight;
            total += stats.y * weight;
        }
    }
    if (row >= first && row < end) store_output4(PASS row, column, acc * output_factor(PASS row, top, total));
}
