// A row's running softmax: the largest score `top`, total = sum exp(score - top), and
// acc[DV] = sum exp(score - top) value. It starts as (NO_SCORE, 0, zeros).
//
//   result   [tokens, Hq, DV]                  `row` counts its rows
//   partial  [tokens, Hq, p.splits, DVP + 4]   float32: acc, then top, total and two unused floats
//
// Scores are in natural units, so that the most negative finite mask does not overflow. `top` stays
// finite, so no infinity is ever subtracted from another.

#define HIDDEN as_float(0xff800000u)  // the score of a key that a row does not see
#define NO_SCORE (-3.402823466e38f)
#define LOG2E 1.4426950408889634f
#define PARTIAL_STATS ((DV + 15) / 16 * 16)
#define PARTIAL_FLOATS (PARTIAL_STATS + 4)

INLINE float weight_of(float score, float top) { return fast_exp2((score - top) * LOG2E); }

INLINE int partial_at(CONTEXT int row, int split) { return (row * p.splits + split) * PARTIAL_FLOATS; }

// What turns a finished row's acc into its output: the sink joins the total, and no keys give 0.
INLINE float output_factor(CONTEXT int row, float top, float total) {
    if (total == 0.0f) return 0.0f;
    if (!HAS(sinks)) return 1.0f / total;
    const float sink = LD(sinks, row % (p.kv_heads * p.share));
    const float peak = fmax(top, sink);
    const float kept = weight_of(top, peak);
    return kept / (total * kept + (sink == peak ? 1.0f : weight_of(sink, peak)));
}

// Writes those of a row's columns i to i + 3 that exist.
INLINE void store_output4(CONTEXT int row, int i, float4 value) {
    const int at = row * DV + i;
    if (DV % 4 == 0) {
        if (i < DV) ST4(result, at, value);
        return;
    }
    if (i < DV) ST(result, at, value.x);
    if (i + 1 < DV) ST(result, at + 1, value.y);
    if (i + 2 < DV) ST(result, at + 2, value.z);
    if (i + 3 < DV) ST(result, at + 3, value.w);
}
