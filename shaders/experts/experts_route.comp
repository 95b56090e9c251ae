// The Vulkan interface of kernels/experts/experts_route.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int TEAM = 1;
layout(constant_id = 7) const int TOP = 1;
layout(constant_id = 8) const int NORMALIZE = 1;
layout(constant_id = 9) const int SIGMOID = 1;
layout(constant_id = 10) const int EXPERT_GROUPS = 1;
layout(constant_id = 11) const int logits_type = 1;
layout(constant_id = 12) const int bias_type = 1;
layout(constant_id = 13) const int chosen_type = 1;
layout(constant_id = 14) const int shares_type = 1;
layout(constant_id = 15) const int keys_length = 1;
layout(constant_id = 16) const int group_keys_length = 1;
layout(constant_id = 17) const int chosen_logits_length = 1;
layout(constant_id = 18) const int team_values_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int logits_at;
    int bias_at;
    int chosen_at;
    int shares_at;
    int experts;
    int top_groups;
    float scale;
    float eps;
} p;
READS(0, logits)
READS(1, bias)
WRITES(2, chosen)
WRITES(3, shares)
shared uint4 keys[keys_length];
shared uint group_keys[group_keys_length];
shared float chosen_logits[chosen_logits_length];
shared float2 team_values[team_values_length];

#include "../../kernels/experts/experts_route.cl"
KERNEL_ENTRY
