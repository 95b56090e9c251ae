// Applies the penalties, and finds each block's peak (sample.h). An invocation owns a block.
//
//   logits, seen [rows, p.tokens].  Where seen is 1 or 2, a positive logit is divided by the repetition
//   penalty and a negative one multiplied. Where it is 2, the presence penalty is then subtracted.

#include "sample.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int row = GLOBAL_ID / p.blocks, block = GLOBAL_ID % p.blocks;
    const float presence = SETTING(row, 4), repetition = SETTING(row, 5);
    float peak = -INFINITE, second = -INFINITE;
    int token = TOKEN_AT(block, 0);
    EACH(j, BLOCK_QUADS) {
        const int first = TOKEN_AT(block, j), left = p.tokens - first;
        const float4 loaded = LD_QUAD(logits, row * p.tokens + first, left);
        const float4 marks = HAS(seen) ? LD_QUAD(seen, row * p.tokens + first, left) : splat4(0.0f);
        float own[4];
        EACH(i, 4) {
            float score = part4(loaded, i);
            if (part4(marks, i) > 0.0f) score = score > 0.0f ? score / repetition : score * repetition;
            if (part4(marks, i) > 1.0f) score -= presence;
            own[i] = i < left ? score : -INFINITE;
            score = (as_uint(own[i]) & 0x7fffffffu) > 0x7f800000u ? INFINITE : own[i];
            if (score > peak) token = first + i;
            second = fmax(second, fmin(peak, score));
            peak = fmax(peak, score);
        }
        ST4(scores, row * 64 * p.blocks + first, make4(own[0], own[1], own[2], own[3]));
    }
    ST4(peaks, 4 * GLOBAL_ID, make4(peak, second, to_float(token), 0.0f));
}
