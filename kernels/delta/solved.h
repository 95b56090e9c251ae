// The chunked delta rule, and what its solvers hand to its scans.
//
// Rows of q and k may be stored divided by factors nq and nk (delta_prepare.cl). With u_i = nk_i w_i
// for what token i writes, D[i,j] = exp(G_i - G_j) and S the state before the chunk:
//   u   = M r,  r_i = beta_i nk_i (v_i - nk_i exp(G_i) k_i S)
//   M   = (I - A)^-1,  A[i,j] = -beta_i nk_i^2 (k_i . k_j) D[i,j] for j < i
//   out = scale nq_i (exp(G_i) q_i S + (O r)_i),  O = P M,  P[i,j] = (q_i . k_j) D[i,j] for j <= i
//   S'  = exp(G_last) S + sum of D[last,j] k_j (x) u_j
// D is a running product of decays: it has no cancellation, and a gate of -inf is just a zero.
// Without DELTA, r has no term in S and M is I.
//
// With a gate for each row of S, G sums each token's largest gate. What is left of the gates is never
// positive, and is multiplied into q and k: from the chunk's start where they meet S, between the two
// tokens in their products, and up to the chunk's end where k is written into S.
//
// Each buffer has a record for each unit, which is one value head of one chunk:
//   weights         quads. For each token: exp(G_i); the multiplier of k S in r; its reach, which is the sum of
//                   D[last,i] |M[i,j]| over i; and D[last,j]. Then exp(G_last) in two parts, and with BY_ROW each row's decay,
//                   in two planes. Last come two outer weights for each token: the multiplier of v in r, and scale nq_i.
//   solved          in float32, [O or M, CHUNK i, CHUNK j]
//                   in float16, [O or M's high or low half, tile, eighth of i, BLOCK j, i within it]
//   faded           only with BY_ROW: [block, CHUNK, KP]. In float32 the blocks are k and q for S, and
//                   k to write. In float16 each k is a high and a low half, and all are times LIFT.

#include "../include/quads.h"

#define DECAY_QUADS (BY_ROW != 0 ? CEIL_DIV(KP, 4) : 0)
#define WEIGHT_QUADS (CHUNK + 1 + 2 * DECAY_QUADS + CHUNK / 2)
#define OUTER_WEIGHTS(unit, token) (4 * ((unit) * WEIGHT_QUADS + CHUNK + 1 + 2 * DECAY_QUADS) + 2 * (token))

// BLOCK is the side of a tile, or 0 for float32. Only the tiles with j <= i are stored.
#define SIDE (BLOCK > 0 ? BLOCK : CHUNK)
#define TRIANGLE (CHUNK / SIDE * (CHUNK / SIDE + 1) / 2)
#define TILE_OF(kind, j, i) ((kind) * TRIANGLE + (i) * ((i) + 1) / 2 + (j))
#define SOLVED_TILES ((DELTA != 0 ? 3 : 1) * TRIANGLE)

#define KEY_BLOCKS (BLOCK > 0 ? 2 : 1)
#define FADED_BLOCKS (2 * KEY_BLOCKS + 1)
#define LIFT (BY_ROW != 0 && BLOCK > 0 ? 256.0f : 1.0f)  // keeps faded rows clear of float16's subnormals
