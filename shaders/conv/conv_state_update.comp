// The Vulkan interface of kernels/conv/conv_state_update.cl, written by tools/build_shaders.py.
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
layout(constant_id = 10) const int x_type = 1;
layout(constant_id = 11) const int conv_state_type = 1;
layout(constant_id = 12) const int spans_type = 1;
layout(constant_id = 13) const int next_state_type = 1;
layout(constant_id = 14) const int journal_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int conv_state_at;
    int spans_at;
    int next_state_at;
    int journal_at;
    int items;
    int channels;
    int lead;
    int tokens;
    int ring;
    int entry_size;
} p;
READS(0, x)
READS(1, conv_state)
READS(2, spans)
WRITES(3, next_state)
WRITES(4, journal)

#include "../../kernels/conv/conv_state_update.cl"
KERNEL_ENTRY
