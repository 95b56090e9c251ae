// The Vulkan interface of kernels/delta/chunk_qk.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int spans_type = 1;
layout(constant_id = 7) const int q_type = 1;
layout(constant_id = 8) const int k_type = 1;
layout(constant_id = 9) const int G_type = 1;
layout(constant_id = 10) const int G_low_type = 1;
layout(constant_id = 11) const int P_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int q_at;
    int k_at;
    int G_at;
    int G_low_at;
    int P_at;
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
READS(1, q)
READS(2, k)
READS(3, G)
READS(4, G_low)
WRITES(5, P)

#include "../../kernels/delta/chunk_qk.cl"
KERNEL_ENTRY
