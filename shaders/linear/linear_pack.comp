// The Vulkan interface of kernels/linear/linear_pack.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int TEAM = 1;
layout(constant_id = 7) const int blocks_type = 1;
layout(constant_id = 8) const int result_type = 1;
layout(constant_id = 9) const int team_values_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int blocks_at;
    int result_at;
    int depth;
    int source_stride;
    int words;
    int block_bytes;
    int low;
    int high;
    int scales;
    int has_units;
    int low_at;
    int low_run;
    int high_at;
    int high_run;
    int scales_at;
    int packing;
    int halves_at;
    int halves;
} p;
READS(0, blocks)
WRITES(1, result)
shared float2 team_values[team_values_length];

#include "../../kernels/linear/linear_pack.cl"
KERNEL_ENTRY
