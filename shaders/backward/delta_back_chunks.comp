// The Vulkan interface of kernels/backward/delta_back_chunks.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int BY_ROW = 1;
layout(constant_id = 9) const int spans_type = 1;
layout(constant_id = 10) const int rows_type = 1;
layout(constant_id = 11) const int decays_type = 1;
layout(constant_id = 12) const int beta_type = 1;
layout(constant_id = 13) const int columns_type = 1;
layout(constant_id = 14) const int states_type = 1;
layout(constant_id = 15) const int d_v_type = 1;
layout(constant_id = 16) const int d_g_type = 1;
layout(constant_id = 17) const int d_beta_type = 1;
layout(constant_id = 18) const int partial_type = 1;
layout(constant_id = 19) const int pairs_length = 1;
layout(constant_id = 20) const int strengths_length = 1;
layout(constant_id = 21) const int gate_sums_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int rows_at;
    int decays_at;
    int beta_at;
    int columns_at;
    int states_at;
    int d_v_at;
    int d_g_at;
    int d_beta_at;
    int partial_at;
    int key_heads;
    int all_key_heads;
    int first_key_head;
    int sharing;
} p;
READS(0, spans)
READS(1, rows)
READS(2, decays)
READS(3, beta)
READS(4, columns)
READS(5, states)
WRITES(6, d_v)
WRITES(7, d_g)
WRITES(8, d_beta)
WRITES(9, partial)
shared float4 pairs[pairs_length];
shared float4 strengths[strengths_length];
shared float gate_sums[gate_sums_length];

#include "../../kernels/backward/delta_back_chunks.cl"
KERNEL_ENTRY
