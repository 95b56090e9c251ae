// The Vulkan interface of kernels/backward/delta_back_solve_matrix.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int NORM = 1;
layout(constant_id = 9) const int STEP = 32;
layout(constant_id = 10) const int LAYOUT = 1;
layout(constant_id = 11) const int spans_type = 1;
layout(constant_id = 12) const int q_type = 1;
layout(constant_id = 13) const int k_type = 1;
layout(constant_id = 14) const int g_type = 1;
layout(constant_id = 15) const int beta_type = 1;
layout(constant_id = 16) const int rows_type = 1;
layout(constant_id = 17) const int factors_type = 1;
layout(constant_id = 18) const int matrices_type = 1;
layout(constant_id = 19) const int weights_type = 1;
layout(constant_id = 20) const int gates_type = 1;
layout(constant_id = 21) const int stage_length = 1;
layout(constant_id = 22) const int row_factors_length = 1;
layout(constant_id = 23) const int token_inputs_length = 1;
layout(constant_id = 24) const int gate_sums_length = 1;
layout(constant_id = 25) const int peaks_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int q_at;
    int k_at;
    int g_at;
    int beta_at;
    int rows_at;
    int factors_at;
    int matrices_at;
    int weights_at;
    int gates_at;
    int key_heads;
    int all_key_heads;
    int first_key_head;
    int sharing;
    float scale;
} p;
READS(0, spans)
READS(1, q)
READS(2, k)
READS(3, g)
READS(4, beta)
WRITES(5, rows)
WRITES(6, factors)
WRITES(7, matrices)
WRITES(8, weights)
WRITES(9, gates)
shared uint4 stage[stage_length];
shared float row_factors[row_factors_length];
shared float4 token_inputs[token_inputs_length];
shared float2 gate_sums[gate_sums_length];
shared uint peaks[peaks_length];

#include "../../kernels/backward/delta_back_solve_matrix.cl"
KERNEL_ENTRY
