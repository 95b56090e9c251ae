// The Vulkan interface of kernels/copy/copy_view.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int source_type = 1;
layout(constant_id = 7) const int target_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int source_at;
    int target_at;
    int items;
    int size1;
    int size2;
    int size3;
    int from_first;
    int from0;
    int from1;
    int from2;
    int from3;
    int to_first;
    int to0;
    int to1;
    int to2;
    int to3;
} p;
READS(0, source)
WRITES(1, target)

#include "../../kernels/copy/copy_view.cl"
KERNEL_ENTRY
