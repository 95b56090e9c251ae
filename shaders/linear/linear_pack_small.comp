// The Vulkan interface of kernels/linear/linear_pack_small.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int TEAM = 1;
layout(constant_id = 7) const int blocks_type = 1;
layout(constant_id = 8) const int factors_type = 1;
layout(constant_id = 9) const int result_type = 1;
layout(constant_id = 10) const int team_values_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int blocks_at;
    int factors_at;
    int result_at;
    int depth;
    int source_stride;
    int words;
    int block_bytes;
    int low;
    int high;
    int extra_bits;
    int scales;
    int scale_bits;
    int table;
} p;
READS(0, blocks)
READS(1, factors)
WRITES(2, result)
shared float2 team_values[team_values_length];

#include "../../kernels/linear/linear_pack_small.cl"
KERNEL_ENTRY
