// Products of items of weights (weights.h) with ROWS rows of x that wait in shared memory. Each weight is
// decoded once for all the rows.
//
// They are float32. With the feature "dot" they are of integers: every 32 elements of x become a scale and
// 16-bit numbers, whose high and low bytes are multiplied by the weights' codes four at a time.
//
// An item of x is PARTS quads: its floats, or four with the bytes of 8 elements and one with the scale and sums.
// The kernel defines STAGED(m, part, item) as the place of such a quad, and STAGE as the elements of a row there.
// stage_eight(m, index, ...) puts elements 8 * index on of row m in their place; whole subgroups call it.
// add_products(items, load, index, item, acc) adds the products of OWN columns' items from `load` * OWN on, which
// are item `index` of their rows and `item` of the stage, to acc[column * ROWS + row].

#include "shuffled.h"
#include "weights.h"

#ifdef HAS_DOT
#define PARTS 5
#else
#define PARTS ITEM_QUADS
#endif
CONSTANT(OWN_SUMS, OWN * ROWS)

#ifdef HAS_DOT
// The high and the low bytes of four values times `factor`, as signed numbers.
INLINE uint2 split_bytes(float4 values, float factor) {
    const uint4 biased = as_uint4(fma(values, splat4(factor), splat4(12582912.0f + 128.0f)));
    const uint even = (biased.x & 0xffffu) | biased.z << 16, odd = (biased.y & 0xffffu) | biased.w << 16;
    return make_uint2((even >> 8 & 0x00ff00ffu) | (odd & 0xff00ff00u), ((even & 0x00ff00ffu) | (odd << 8 & 0xff00ff00u)) ^ 0x80808080u);
}

INLINE void stage_eight(CONTEXT int m, int index, float4 first, float4 second) {
    const float4 sizes = fmax(fabs(first), fabs(second));
    float size = fmax(max4(sizes), 1e-30f);
    EACH(i, 2) size = fmax(size, shuffle_xor(size, 1 << i));
    const float sum = shuffled_sum(PASS sum4(first + second), 2), other = shuffle_xor(sum, 2), factor = 32600.0f / size;
    const uint2 a = split_bytes(first, factor), b = split_bytes(second, factor);
    if (index >= STAGE / 8) return;
    STAGED(m, index & 3, index >> 2) = make_uint4(a.x, b.x, a.y, b.y);
    // Bytes cannot hold NaN or infinity, so the scale does.
    const float scale = is_finite(sum + other) ? size * (1.0f / 32600.0f) : NOT_A_NUMBER;
    if ((index & 3) == 0) STAGED(m, 4, index >> 2) = as_uint4(make4(scale, sum, other, sum + other));
}

#define SIGNED (ZERO == 128)  // then code - ZERO is a signed byte
#define SIDES (SCALED_IN_HALVES ? 2 : 1)

INLINE void add_products(CONTEXT Item items[OWN_LOADS], int load, int index, int item, INOUT float acc[OWN_SUMS]) {
    EACH(m, ROWS) {
        const float4 about = as_float4(STAGED(m, 4, item));
        EACH(side, SIDES) {
            int high[OWN], low[OWN];
            EACH(n, OWN) high[n] = low[n] = 0;
            EACH(j, 4 / SIDES) {
                const uint4 bytes = STAGED(m, 2 * side + j, item);
                EACH(n, OWN) EACH(i, 2) {
                    const uint codes = item_bytes(PASS items[n], 4 * side + 2 * j + i) ^ (SIGNED ? 0x80808080u : 0u);
                    high[n] = dot_bytes(codes, word_of(bytes, i), high[n]);
                    low[n] = dot_bytes(codes, word_of(bytes, 2 + i), low[n]);
                }
            }
            const float x_sum = SIDES == 1 ? about.w : part4(about, 1 + side);
            EACH(n, OWN) {
                const float2 scaling = item_scaling(items[n], index, side);
                float product = to_float(256 * high[n] + low[n]) * about.x;
                if (!SIGNED && ZERO != 0) product -= to_float(ZERO) * x_sum;
                acc[n * ROWS + m] = fma(scaling.x, product, HAS_OFFSETS ? fma(scaling.y, x_sum, acc[n * ROWS + m]) : acc[n * ROWS + m]);
            }
        }
    }
}
#else
INLINE void stage_eight(CONTEXT int m, int index, float4 first, float4 second) {
    if (index >= STAGE / 8) return;
    STAGED(m, 2 * index % PARTS, 2 * index / PARTS) = as_uint4(first);
    STAGED(m, 2 * index % PARTS + 1, 2 * index / PARTS) = as_uint4(second);
}

// One row is multiplied by the codes, and its sums are scaled.
INLINE void add_to_row(CONTEXT Item items[OWN_LOADS], int load, int index, int item, INOUT float acc[OWN_SUMS]) {
    EACH(side, SCALED_IN_HALVES ? 2 : 1) {
        const int quads = SCALED_IN_HALVES ? 4 : ITEM_QUADS;
        float products[OWN], x_sum = 0.0f;
        EACH(n, OWN) products[n] = 0.0f;
        EACH(j, quads) {
            float4 codes[OWN];
            EACH(n, OWN) codes[n] = item_codes(PASS items[load * OWN + n], side * quads + j);
            const float4 values = as_float4(STAGED(0, side * quads + j, item));
            if (HAS_OFFSETS) x_sum += sum4(values);
            EACH(n, OWN) EACH(i, 4) products[n] = fma(part4(codes[n], i), part4(values, i), products[n]);
        }
        EACH(n, OWN) {
            const float2 scaling = item_scaling(items[load * OWN + n], index, side);
            const float scaled = scaling.x * products[n];
            acc[n] += HAS_OFFSETS ? fma(scaling.y, x_sum, scaled) : scaled;
        }
    }
}

// For several rows the weights are scaled instead, which needs no second set of sums.
INLINE void add_products(CONTEXT Item items[OWN_LOADS], int load, int index, int item, INOUT float acc[OWN_SUMS]) {
    if (ROWS == 1) {
        add_to_row(PASS items, load, index, item, acc);
        return;
    }
    EACH(q, ITEM_QUADS) {
        float4 weights[OWN];
        EACH(n, OWN) weights[n] = item_weights(PASS items[load * OWN + n], index, q);
        EACH(m, ROWS) {
            const float4 values = as_float4(STAGED(m, q, item));
            EACH(n, OWN) EACH(i, 4) acc[n * ROWS + m] = fma(part4(weights[n], i), part4(values, i), acc[n * ROWS + m]);
        }
    }
}
#endif
