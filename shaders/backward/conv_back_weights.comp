// The Vulkan interface of kernels/backward/conv_back_weights.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int shares_type = 1;
layout(constant_id = 7) const int d_conv_weight_type = 1;
layout(constant_id = 8) const int d_conv_bias_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int shares_at;
    int d_conv_weight_at;
    int d_conv_bias_at;
    int items;
    int channels;
    int width;
    int spans;
    int adds;
} p;
READS(0, shares)
WRITES(1, d_conv_weight)
WRITES(2, d_conv_bias)

#include "../../kernels/backward/conv_back_weights.cl"
KERNEL_ENTRY
