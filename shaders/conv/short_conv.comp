// The Vulkan interface of kernels/conv/short_conv.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int W = 1;
layout(constant_id = 7) const int GATED = 1;
layout(constant_id = 8) const int CHANNELS_FIRST = 1;
layout(constant_id = 9) const int ALIGNED = 1;
layout(constant_id = 10) const int RUN = 1;
layout(constant_id = 11) const int x_type = 1;
layout(constant_id = 12) const int conv_state_type = 1;
layout(constant_id = 13) const int conv_weight_type = 1;
layout(constant_id = 14) const int conv_bias_type = 1;
layout(constant_id = 15) const int spans_type = 1;
layout(constant_id = 16) const int result_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int conv_state_at;
    int conv_weight_at;
    int conv_bias_at;
    int spans_at;
    int result_at;
    int items;
    int channels;
    int lead;
    int tokens;
} p;
READS(0, x)
READS(1, conv_state)
READS(2, conv_weight)
READS(3, conv_bias)
READS(4, spans)
WRITES(5, result)

#include "../../kernels/conv/short_conv.cl"
KERNEL_ENTRY
