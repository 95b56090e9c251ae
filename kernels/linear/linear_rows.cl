// `linear` (linear.h) for a few rows of x, in float32. It reads each weight once, straight into registers.
//
// Of each 32 invocations, 8 go side by side along the depth, in 4 sets of OWN columns. So a load takes
// whole cache lines of weights, and the 4 sets share their loads of x. Further 32s share out the depth.

#include "linear.h"
#include "normed.h"

#define OWN CEIL_DIV(COLUMNS, 4)
#define ALONG (GROUP / 4)            // invocations along the depth
#define AHEAD (QUANTISED ? 1 : 4)    // items of each column that are loaded together
#define SHUFFLED (SUBGROUP >= 8 ? 8 : 1)  // invocations whose sums are added before they reach shared memory
#define TERMS (ALONG / SHUFFLED)
#define SUM_AT(m, n) (((m) * (COLUMNS + 1) + (n)) * (TERMS + 1))  // column COLUMNS has the squares of x

INLINE void share_sum(CONTEXT int at, int along, float sum, bool is_needed) {
#ifdef HAS_SUBGROUP
    UNROLL for (int mask = 1; mask < SHUFFLED; mask *= 2) sum += shuffle_xor(sum, mask);
#endif
    if (is_needed && (along & (SHUFFLED - 1)) == 0) sums[at + along / SHUFFLED] = sum;
}

INLINE float total(CONTEXT int at) {
    float sum = 0.0f;
    for (int i = 0; i < TERMS; i++) sum += sums[at + i];
    return sum;
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    const int set = LOCAL_ID >> 3 & 3, along = (LOCAL_ID >> 5) * 8 + (LOCAL_ID & 7);
    const int items = t.first_weight < 0 ? 0 : CEIL_DIV(p.depth, ITEM);
    int starts[ROWS], rows[OWN];
    float acc[OWN * ROWS], squares[ROWS];
    EACH(m, ROWS) {
        starts[m] = x_start(PASS t, m);
        squares[m] = 0.0f;
    }
    EACH(n, OWN) rows[n] = weight_row(PASS t, set * OWN + n);
    EACH(i, OWN * ROWS) acc[i] = 0.0f;

    NO_UNROLL for (int first = along; first < items; first += AHEAD * ALONG) {
        Item loaded[AHEAD * OWN];
        EACH(a, AHEAD) EACH(n, OWN) loaded[a * OWN + n] = load_item(PASS rows[n], first + a * ALONG);
        EACH(a, AHEAD) EACH(side, SCALED_IN_HALVES ? 2 : 1) {
            const int index = first + a * ALONG, quads = SCALED_IN_HALVES ? 4 : ITEM_QUADS;
            float products[OWN * ROWS], x_sums[ROWS];
            EACH(i, OWN * ROWS) products[i] = 0.0f;
            EACH(m, ROWS) x_sums[m] = 0.0f;
            EACH(j, quads) {
                const int q = side * quads + j, k = index * ITEM + 4 * q, left = QUANTISED ? 4 : p.depth - k;
                float4 codes[OWN];
                EACH(n, OWN) codes[n] = item_codes(loaded[a * OWN + n], q);
                EACH(m, ROWS) {
                    float4 values = LD_QUAD(x, starts[m] + k, left);
                    if (HAS(norm_weight)) {
                        squares[m] += dot(values, values);
                        values *= LD_QUAD(norm_weight, k, left);
                    }
                    if (HAS_OFFSETS) x_sums[m] += sum4(values);
                    EACH(n, OWN) EACH(i, 4) products[n * ROWS + m] = fma(part4(codes[n], i), part4(values, i), products[n * ROWS + m]);
                }
            }
            EACH(n, OWN) {
                const float2 scaling = item_scaling(loaded[a * OWN + n], index, side);
                EACH(m, ROWS) {
                    const float scaled = scaling.x * products[n * ROWS + m];
                    acc[n * ROWS + m] += HAS_OFFSETS ? fma(scaling.y, x_sums[m], scaled) : scaled;
                }
            }
        }
    }

    EACH(m, ROWS) {
        EACH(n, OWN) share_sum(PASS SUM_AT(m, set * OWN + n), along, acc[n * ROWS + m], true);
        if (HAS(norm_weight)) share_sum(PASS SUM_AT(m, COLUMNS), along, squares[m], set == 0);
    }
    BARRIER();
    if (LOCAL_ID >= ROWS * OWN || t.first_weight < 0) return;
    const int m = LOCAL_ID / OWN, n = LOCAL_ID % OWN * 4;
    const float4 y = make4(total(PASS SUM_AT(m, n)), total(PASS SUM_AT(m, n + 1)), total(PASS SUM_AT(m, n + 2)), total(PASS SUM_AT(m, n + 3)));
    finish_in_tile(PASS t, m, n, normed(PASS y, HAS(norm_weight) ? total(PASS SUM_AT(m, COLUMNS)) : 0.0f, x_start(PASS t, m)));
}
