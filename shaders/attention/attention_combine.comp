// The Vulkan interface of kernels/attention/attention_combine.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int DV = 64;
layout(constant_id = 7) const int LANES = 16;
layout(constant_id = 8) const int partial_type = 1;
layout(constant_id = 9) const int sinks_type = 1;
layout(constant_id = 10) const int extent_type = 1;
layout(constant_id = 11) const int result_type = 1;
layout(constant_id = 12) const int sums_length = 1;
layout(constant_id = 13) const int lane_stats_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int partial_at;
    int sinks_at;
    int extent_at;
    int result_at;
    int rows;
    int kv_heads;
    int share;
    int splits;
} p;
READS(0, partial)
READS(1, sinks)
READS(2, extent)
WRITES(3, result)
shared float4 sums[sums_length];
shared float2 lane_stats[lane_stats_length];

#include "../../kernels/attention/attention_combine.cl"
KERNEL_ENTRY
