// The Vulkan interface of kernels/delta/chunk_g_cumsum.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int spans_type = 1;
layout(constant_id = 7) const int g_type = 1;
layout(constant_id = 8) const int G_type = 1;
layout(constant_id = 9) const int G_low_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int g_at;
    int G_at;
    int G_low_at;
    int items;
    int chunk;
    int key_heads;
    int heads;
    int key_width;
    int value_width;
    int gates;
    int key_stride;
    int value_stride;
    int fresh;
    int delta;
    float scale;
} p;
READS(0, spans)
READS(1, g)
WRITES(2, G)
WRITES(3, G_low)

#include "../../kernels/delta/chunk_g_cumsum.cl"
KERNEL_ENTRY
