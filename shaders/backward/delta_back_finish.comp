// The Vulkan interface of kernels/backward/delta_back_finish.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int BY_ROW = 1;
layout(constant_id = 9) const int NORM = 1;
layout(constant_id = 10) const int TEAM = 1;
layout(constant_id = 11) const int spans_type = 1;
layout(constant_id = 12) const int rows_type = 1;
layout(constant_id = 13) const int factors_type = 1;
layout(constant_id = 14) const int partial_type = 1;
layout(constant_id = 15) const int d_q_type = 1;
layout(constant_id = 16) const int d_k_type = 1;
layout(constant_id = 17) const int team_values_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int rows_at;
    int factors_at;
    int partial_at;
    int d_q_at;
    int d_k_at;
    int key_heads;
    int all_key_heads;
    int first_key_head;
    int sharing;
} p;
READS(0, spans)
READS(1, rows)
READS(2, factors)
READS(3, partial)
WRITES(4, d_q)
WRITES(5, d_k)
shared float2 team_values[team_values_length];

#include "../../kernels/backward/delta_back_finish.cl"
KERNEL_ENTRY
