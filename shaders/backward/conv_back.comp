// The Vulkan interface of kernels/backward/conv_back.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int W = 1;
layout(constant_id = 7) const int x_type = 1;
layout(constant_id = 8) const int conv_weight_type = 1;
layout(constant_id = 9) const int conv_bias_type = 1;
layout(constant_id = 10) const int conv_state_type = 1;
layout(constant_id = 11) const int d_out_type = 1;
layout(constant_id = 12) const int spans_type = 1;
layout(constant_id = 13) const int d_x_type = 1;
layout(constant_id = 14) const int d_conv_state_type = 1;
layout(constant_id = 15) const int shares_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int conv_weight_at;
    int conv_bias_at;
    int conv_state_at;
    int d_out_at;
    int spans_at;
    int d_x_at;
    int d_conv_state_at;
    int shares_at;
    int items;
    int channels;
    int lead;
} p;
READS(0, x)
READS(1, conv_weight)
READS(2, conv_bias)
READS(3, conv_state)
READS(4, d_out)
READS(5, spans)
WRITES(6, d_x)
WRITES(7, d_conv_state)
WRITES(8, shares)

#include "../../kernels/backward/conv_back.cl"
KERNEL_ENTRY
