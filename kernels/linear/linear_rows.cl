// `linear` (linear.h) for a few rows of x (operand.h). It reads each weight once, straight into registers.
//
// x waits in shared memory, STAGE elements of each row at a time. ALONG invocations go side by side along
// the depth, 32 weights each in a step, through OWN columns at once. The group has SETS such sets, and
// takes its COLUMNS columns in BATCHES. The next step's weights are always on their way.
//
// Products are float32. With the feature "dot" they are of integers: every 32 elements of x become a scale
// and 16-bit numbers, whose high and low bytes are multiplied by the weights' codes four at a time.

#include "linear.h"
#include "operand.h"

#define SETS max(1, GROUP / ALONG)
#define BATCHES max(1, COLUMNS / (SETS * OWN))
#define LOADS (32 / ITEM)  // items of a column in a step
#define STEPS max(1, STAGE / (32 * ALONG))
#define SHUFFLED max(1, min(ALONG, SUBGROUP))  // invocations whose sums are added before they reach shared memory
#define TERMS (ALONG / SHUFFLED)
#define SUM_AT(m, n) (((m) * COLUMNS + (n)) * (TERMS | 1))
#define SQUARES (GROUP / max(1, SUBGROUP))  // terms of a row's sum of squares
#define NORMS_ROWS (HAS(norm_weight) && HEADS == 1)
#define ROUNDS CEIL_DIV(STAGE, 8 * GROUP)  // in which an invocation stages 8 elements
CONSTANT(OWN_LOADS, OWN * LOADS)
CONSTANT(OWN_SUMS, OWN * ROWS)

// An item of x is PARTS quads: its floats, or four with the bytes of 8 elements and one with the scale and sums.
#ifdef HAS_DOT
#define PARTS 5
#define PITCH (STAGE / ITEM + 2)
#else
#define PARTS ITEM_QUADS
#define PITCH (STAGE / ITEM + 8 / ITEM_QUADS)
#endif
#define STAGED(m, part, item) stage[((m) * PARTS + (part)) * PITCH + (item)]

INLINE float shuffled_sum(CONTEXT float sum, int lanes) {
#ifdef HAS_SUBGROUP
    UNROLL for (int mask = 1; mask < lanes; mask *= 2) sum += shuffle_xor(sum, mask);
#endif
    return sum;
}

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
                    const uint codes = item_bytes(items[n], 4 * side + 2 * j + i) ^ (SIGNED ? 0x80808080u : 0u);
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

// Adds the products of each column's item `load`, which is item `index` of its row and `item` of the stage.
INLINE void add_products(CONTEXT Item items[OWN_LOADS], int load, int index, int item, INOUT float acc[OWN_SUMS]) {
    EACH(side, SCALED_IN_HALVES ? 2 : 1) {
        const int quads = SCALED_IN_HALVES ? 4 : ITEM_QUADS;
        float products[OWN_SUMS], x_sums[ROWS];
        EACH(i, OWN_SUMS) products[i] = 0.0f;
        EACH(m, ROWS) x_sums[m] = 0.0f;
        EACH(j, quads) {
            float4 codes[OWN];
            EACH(n, OWN) codes[n] = item_codes(items[load * OWN + n], side * quads + j);
            EACH(m, ROWS) {
                const float4 values = as_float4(STAGED(m, side * quads + j, item));
                if (HAS_OFFSETS) x_sums[m] += sum4(values);
                EACH(n, OWN) EACH(i, 4) products[n * ROWS + m] = fma(part4(codes[n], i), part4(values, i), products[n * ROWS + m]);
            }
        }
        EACH(n, OWN) {
            const float2 scaling = item_scaling(items[load * OWN + n], index, side);
            EACH(m, ROWS) {
                const float scaled = scaling.x * products[n * ROWS + m];
                acc[n * ROWS + m] += HAS_OFFSETS ? fma(scaling.y, x_sums[m], scaled) : scaled;
            }
        }
    }
}
#endif

// Stages row m from element `first` on.
INLINE void stage_row(CONTEXT int m, int start, int first) {
    float4 values[2 * ROUNDS];
    float own_squares = 0.0f;
#define K_OF(i) (first + 8 * ((i) / 2 * GROUP + LOCAL_ID) + 4 * ((i) % 2))
#define IS_STAGED(i) (STAGE % (8 * GROUP) == 0 || (i) / 2 * GROUP + LOCAL_ID < STAGE / 8)
    EACH(i, 2 * ROUNDS) {
        const int k = IS_STAGED(i) ? K_OF(i) : p.depth;
        const float4 plain = PLAIN_QUAD(start, k);
        own_squares += dot(plain, plain);
        values[i] = weighted(PASS plain, start, k);
    }
    find_head_squares(PASS start);
    EACH(i, ROUNDS) {
        const float2 factors = head_factors(PASS K_OF(2 * i));
        stage_eight(PASS m, i * GROUP + LOCAL_ID, values[2 * i] * factors.x * factors.y, values[2 * i + 1] * factors.x * factors.y);
    }
    if (NORMS_ROWS) {
        const int lanes = max(1, SUBGROUP), term = m * SQUARES + LOCAL_ID / lanes;
        own_squares = shuffled_sum(PASS own_squares, lanes);
        if (LOCAL_ID % lanes == 0) row_squares[term] = first == 0 ? own_squares : row_squares[term] + own_squares;
    }
    if (HEADS > 1 && ROWS > 1) BARRIER();
}

INLINE float total(CONTEXT int at) {
    float sum = 0.0f;
    for (int i = 0; i < TERMS; i++) sum += sums[at + i];
    return sum;
}

KERNEL {
    const Tile t = find_tile(PASS_ONLY);
    if (HAS(routes) && t.first_weight < 0) return;
    const int set = LOCAL_ID / ALONG, along = LOCAL_ID % ALONG;
    Item next[OWN_LOADS];
#define LOAD_STEP(first, batch, step)                                                                 \
    EACH(load, LOADS) EACH(n, OWN) next[load * OWN + n] = load_item(                                  \
        PASS weight_row(PASS t, ((batch) * SETS + set) * OWN + n), (first) / ITEM + ((step) * LOADS + load) * ALONG + along)
    LOAD_STEP(0, 0, 0);
    const int own_row = min(LOCAL_ID / CEIL_DIV(COLUMNS, 4), ROWS - 1), own_column = LOCAL_ID % CEIL_DIV(COLUMNS, 4) * 4;
    const float4 added = early_in_tile(PASS t, own_row, own_column);

    NO_UNROLL for (int first = 0; first < p.depth; first += STAGE) {
        NO_UNROLL for (int m = 0; m < ROWS; m++) stage_row(PASS m, x_start(PASS t, m), first);
        BARRIER();
        NO_UNROLL for (int batch = 0; batch < BATCHES; batch++) {
            float acc[OWN_SUMS];
            EACH(i, OWN_SUMS) acc[i] = 0.0f;
            NO_UNROLL for (int step = 0; step < STEPS; step++) {
                Item items[OWN_LOADS];
                EACH(i, OWN_LOADS) items[i] = next[i];
                const bool ends_batch = step == STEPS - 1, ends_stage = ends_batch && batch == BATCHES - 1;
                if (!ends_stage || first + STAGE < p.depth) {
                    LOAD_STEP(ends_stage ? first + STAGE : first, ends_stage ? 0 : ends_batch ? batch + 1 : batch, ends_batch ? 0 : step + 1);
                }
                EACH(load, LOADS) {
                    const int item = (step * LOADS + load) * ALONG + along;
                    add_products(PASS items, load, first / ITEM + item, item, acc);
                }
            }
            EACH(i, OWN_SUMS) acc[i] = shuffled_sum(PASS acc[i], SHUFFLED);
            if (along % SHUFFLED == 0) EACH(n, OWN) EACH(m, ROWS) {
                const int at = SUM_AT(m, (batch * SETS + set) * OWN + n) + along / SHUFFLED;
                sums[at] = first == 0 ? acc[n * ROWS + m] : sums[at] + acc[n * ROWS + m];
            }
        }
        BARRIER();
    }

    if (LOCAL_ID >= ROWS * COLUMNS / 4) return;
    const int at = SUM_AT(own_row, own_column), apart = SUM_AT(0, 1);
    float4 y = make4(total(PASS at), total(PASS at + apart), total(PASS at + 2 * apart), total(PASS at + 3 * apart));
    if (NORMS_ROWS) {
        float sum = 0.0f;
        for (int i = 0; i < SQUARES; i++) sum += row_squares[own_row * SQUARES + i];
        y = normed(PASS y, sum, x_start(PASS t, own_row));
    }
    finish_in_tile(PASS t, own_row, own_column, y, added);
}
