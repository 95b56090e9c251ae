// `linear` (linear.h) for many rows without matrix units, with two float16 products in each instruction.
// x and the weights both have units. An invocation owns OWN_ROWS rows and four columns.
//
// Only 16 products are added in float16 before the sum joins one in float32. x is made smaller than 2^7
// and the weights than 2^4, so those sums cannot overflow.

#define DEPTH 32
#include "half_tiles.h"

#define ACROSS CEIL_DIV(COLUMNS, 4)  // invocations side by side
#define DOWN CEIL_DIV(GROUP, ACROSS)
#define OWN_ROWS CEIL_DIV(ROWS, DOWN)
// Neighbouring invocations, four columns apart, read neighbouring lines.
#define LINE_OF(n) (ROWS + ((n) & 3) * ACROSS + ((n) >> 2))
#define SHRUNK_BY 262144.0f

INLINE uint4 shrunk(uint4 quad, bool is_x) {
    const uint factor = is_x ? 0x20002000u : 0x10001000u;  // 2^-7 and 2^-11
    return make_uint4(fma_halves(quad.x, factor, 0u), fma_halves(quad.y, factor, 0u), fma_halves(quad.z, factor, 0u), fma_halves(quad.w, factor, 0u));
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    const int across = LOCAL_ID % ACROSS, down = LOCAL_ID / ACROSS;
    const int first = t.split * p.stretch, end = t.first_weight < 0 ? first - DEPTH : min(p.depth, first + p.stretch);
    float4 acc[OWN_ROWS];
    EACH(m, OWN_ROWS) acc[m] = splat4(0.0f);
    START_TILES(t);

    NO_UNROLL for (int k = first; k < end + DEPTH; k += DEPTH) {
        LOAD_TILES(k, end);
        if (k > first) {
            uint sums[4 * OWN_ROWS];
            EACH(i, 4 * OWN_ROWS) sums[i] = 0u;
            EACH(q, QUADS) {
                uint4 weights[4];
                EACH(n, 4) weights[n] = stage[LINE_OF(4 * across + n) * PITCH + q];
                EACH(m, OWN_ROWS) {
                    const uint4 row = stage[(m * DOWN + down) * PITCH + q];
                    EACH(i, 4) EACH(n, 4) sums[4 * m + n] = fma_halves(word_of(row, i), word_of(weights[n], i), sums[4 * m + n]);
                }
            }
            EACH(m, OWN_ROWS) {
                const float4 a = unpack4(TYPE_F16, make_uint2(sums[4 * m], sums[4 * m + 1])), b = unpack4(TYPE_F16, make_uint2(sums[4 * m + 2], sums[4 * m + 3]));
                acc[m] += make4(a.x, a.z, b.x, b.z) + make4(a.y, a.w, b.y, b.w);
            }
        }
        BARRIER();
        STORE_TILES(shrunk)
        BARRIER();
    }

    share_units(PASS t);
    BARRIER();
    if (t.first_weight < 0) return;
    const float4 units = as_float4(stage[ROWS / 4 + across]);
    EACH(i, OWN_ROWS) acc[i] = acc[i] * SHRUNK_BY * units;
    NO_UNROLL for (int i = 0; i < OWN_ROWS; i++) {
        const int m = i * DOWN + down;
        const float4 y = acc[0];
        EACH(j, OWN_ROWS - 1) acc[j] = acc[j + 1];
        finish_in_tile(PASS t, m, 4 * across, y * as_float(QUAD_WORD(stage, 0, m)), early_in_tile(PASS t, m, 4 * across));
    }
}
