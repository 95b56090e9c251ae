// The backward pass of the gated delta rule, in chunks of 16 tokens: its formulas, and what its kernels hand on.
//
// Products with decays are taken for each row of S. D[i,j] is the product of the decays of tokens j + 1 to i, a_i
// that of the chunk's tokens up to i, and b_j = D[last,j]. They are running products, so a gate of -inf is just a 0.
// With S before the chunk, dS the gradient of the state after it, and `do` that of the output times the scale:
//
//   A[i,j] = k_i . D[i,j] k_j for j < i       P[i,j] = q_i . D[i,j] k_j for j <= i
//   r_i  = v_i - a_i k_i S - sum of A[i,j] beta_j r_j                   (token i writes w_i = beta_i r_i)
//   dw_j = b_j k_j dS + sum of (P[i,j] do_i - A[i,j] beta_i dw_i)
//   S after    = a_last S + sum of b_j k_j (x) beta_j r_j
//   dS before  = a_last dS + sum of a_i (q_i (x) do_i - k_i (x) beta_i dw_i)
//
// The first and the third line go forward through the chunks, and the other two in reverse. Neither direction
// needs the other. Then each chunk's gradients follow from its S, dS, r and dw.
//
// heads.h says what a unit is. Scratch is float32, with zeros past K, V and a chunk's tokens:
//
//   rows      [chunk, key head, q or k, CHUNK, KP], normalised
//   factors   [chunk, key head, CHUNK, 4]: the two factors of q's norm, and of k's
//   decays    [unit, CHUNK], or with BY_ROW [unit, CHUNK, KP]
//   keys      [unit]: for each direction what S is multiplied by to give r or dw, [KP, CHUNK]; for each what r or
//             dw is written along, [CHUNK, KP]; a_i q_i, [CHUNK, KP]; and a_last in two parts, [2, KP]
//   columns   [unit, r or dw or do, VP, CHUNK]. Until the scan, r and dw lack their terms in S and dS.
//   states    [unit, S or dS, KP / 16, VP, 16]
//   partial   [unit, dq or dk, CHUNK, KP]: before the norm, and before value heads are added up. With BY_ROW a
//             third plane has dg.

#include "heads.h"
#include "slices.h"

#define CHUNK 16
#define KP (CEIL_DIV(K, 16) * 16)
#define VP (CEIL_DIV(V, 16) * 16)

#define ROW_AT(key_unit, which, t) ((((key_unit) * 2 + (which)) * CHUNK + (t)) * KP)
#define QUERY(unit, t, d) LD_SCRATCH(rows, ROW_AT((unit) / p.sharing, 0, t) + (d))
#define KEY(unit, t, d) LD_SCRATCH(rows, ROW_AT((unit) / p.sharing, 1, t) + (d))
#define DECAY(unit, t, d) (BY_ROW != 0 ? LD_SCRATCH(decays, ((unit) * CHUNK + (t)) * KP + (d)) : splat(as_float(LDW(decays, (unit) * CHUNK + (t)))))

#define KEYS_AT(unit, plane) (((unit) * (5 * CHUNK + 2) + (plane) * CHUNK) * KP)
#define READING_KEYS 0
#define WRITING_KEYS 2
#define FADED_QUERIES 4
#define CHUNK_DECAY 5

#define COLUMNS_AT(unit, plane) (((unit) * 3 + (plane)) * VP * CHUNK)
#define RESIDUALS FORWARD
#define WRITTEN_GRADIENTS REVERSE
#define OUTPUT_GRADIENTS 2

#define PARTIAL_AT(unit, plane, t) ((((unit) * (2 + BY_ROW) + (plane)) * CHUNK + (t)) * KP)
#define STATE_AT(unit, direction, d) ((((unit) * 2 + (direction)) * (KP / 16) + (d) / 16) * VP * 16 + (d) % 16)

// The floats that exist from element d on, in token t's row of this width.
#define VALID_IN(span, t, width, d) ((t) < (span).count ? (width) - (d) : 0)

// Between an array with a slice for each token, which storing uses up, and a plane [channels, CHUNK] from `at` on.
#ifdef HAS_CPU
#define STORE_BY_CHANNEL(b, at, x) { transpose16(x); EACH(l, 16) ST16(b, (at) + l * CHUNK, 16, x[l]); }
#define LOAD_BY_CHANNEL(b, at, x) { EACH(l, 16) x[l] = LD16(b, (at) + l * CHUNK, 16); transpose16(x); }
#else
#define STORE_BY_CHANNEL(b, at, x) EACH(n, 4) STW4(b, (at) + 4 * n, as_uint4(make4(x[4 * n], x[4 * n + 1], x[4 * n + 2], x[4 * n + 3])));
#define LOAD_BY_CHANNEL(b, at, x) EACH(t, CHUNK) x[t] = part4(as_float4(LDW4(b, (at) + t / 4 * 4)), t % 4);
#endif
