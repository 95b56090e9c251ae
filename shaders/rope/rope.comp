// The Vulkan interface of kernels/rope/rope.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int ALIGNED = 1;
layout(constant_id = 7) const int TEAM = 1;
layout(constant_id = 8) const int QUADS = 1;
layout(constant_id = 9) const int q_type = 1;
layout(constant_id = 10) const int k_type = 1;
layout(constant_id = 11) const int positions_type = 1;
layout(constant_id = 12) const int frequencies_type = 1;
layout(constant_id = 13) const int q_weight_type = 1;
layout(constant_id = 14) const int k_weight_type = 1;
layout(constant_id = 15) const int q_result_type = 1;
layout(constant_id = 16) const int k_result_type = 1;
layout(constant_id = 17) const int team_values_length = 1;
layout(constant_id = 18) const int heads_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int q_at;
    int k_at;
    int positions_at;
    int frequencies_at;
    int q_weight_at;
    int k_weight_at;
    int q_result_at;
    int k_result_at;
    int rows;
    int q_heads;
    int k_heads;
    int width;
    int pairs;
    int interleaved;
    float scale;
    float eps;
} p;
READS(0, q)
READS(1, k)
READS(2, positions)
READS(3, frequencies)
READS(4, q_weight)
READS(5, k_weight)
WRITES(6, q_result)
WRITES(7, k_result)
shared float2 team_values[team_values_length];
shared float4 heads[heads_length];

#include "../../kernels/rope/rope.cl"
KERNEL_ENTRY
