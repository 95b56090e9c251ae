// The Vulkan interface of kernels/sample/sample_draw.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int ALIGNED = 1;
layout(constant_id = 7) const int TEAM = 1;
layout(constant_id = 8) const int scores_type = 1;
layout(constant_id = 9) const int peaks_type = 1;
layout(constant_id = 10) const int settings_type = 1;
layout(constant_id = 11) const int seeds_type = 1;
layout(constant_id = 12) const int result_type = 1;
layout(constant_id = 13) const int team_values_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int scores_at;
    int peaks_at;
    int settings_at;
    int seeds_at;
    int result_at;
    int blocks;
    int settings_stride;
} p;
READS(0, scores)
READS(1, peaks)
READS(2, settings)
READS(3, seeds)
WRITES(4, result)
shared float2 team_values[team_values_length];

#include "../../kernels/sample/sample_draw.cl"
KERNEL_ENTRY
