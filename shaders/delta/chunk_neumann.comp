// The Vulkan interface of kernels/delta/chunk_neumann.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int spans_type = 1;
layout(constant_id = 7) const int q_type = 1;
layout(constant_id = 8) const int k_type = 1;
layout(constant_id = 9) const int beta_type = 1;
layout(constant_id = 10) const int G_type = 1;
layout(constant_id = 11) const int G_low_type = 1;
layout(constant_id = 12) const int M_type = 1;
layout(constant_id = 13) const int a_row_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int q_at;
    int k_at;
    int beta_at;
    int G_at;
    int G_low_at;
    int M_at;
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
READS(3, beta)
READS(4, G)
READS(5, G_low)
WRITES(6, M)
shared float a_row[a_row_length];

#include "../../kernels/delta/chunk_neumann.cl"
KERNEL_ENTRY
