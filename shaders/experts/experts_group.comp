// The Vulkan interface of kernels/experts/experts_group.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int ALIGNED = 1;
layout(constant_id = 7) const int chosen_type = 1;
layout(constant_id = 8) const int routes_type = 1;
layout(constant_id = 9) const int counts_type = 1;
layout(constant_id = 10) const int found_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int chosen_at;
    int routes_at;
    int counts_at;
    int rows;
    int tile;
    int tiles;
} p;
READS(0, chosen)
WRITES(1, routes)
WRITES(2, counts)
shared int found[found_length];

#include "../../kernels/experts/experts_group.cl"
KERNEL_ENTRY
