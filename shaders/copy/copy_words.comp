// The Vulkan interface of kernels/copy/copy_words.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int RUN = 1;
layout(constant_id = 7) const int source_type = 1;
layout(constant_id = 8) const int rows_type = 1;
layout(constant_id = 9) const int target_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int source_at;
    int rows_at;
    int target_at;
    int items;
    int words;
} p;
READS(0, source)
READS(1, rows)
WRITES(2, target)

#include "../../kernels/copy/copy_words.cl"
KERNEL_ENTRY
