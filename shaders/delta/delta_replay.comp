// The Vulkan interface of kernels/delta/delta_replay.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int W = 1;
layout(constant_id = 9) const int GATES = 1;
layout(constant_id = 10) const int ALIGNED = 1;
layout(constant_id = 11) const int journal_type = 1;
layout(constant_id = 12) const int initial_type = 1;
layout(constant_id = 13) const int spans_type = 1;
layout(constant_id = 14) const int conv_state_type = 1;
layout(constant_id = 15) const int state_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int journal_at;
    int initial_at;
    int spans_at;
    int conv_state_at;
    int state_at;
    int key_heads;
    int heads;
    int channels;
    int fresh;
    int state_groups;
    int span_groups;
    int ring;
    int entry_size;
} p;
READS(0, journal)
READS(1, initial)
READS(2, spans)
WRITES(3, conv_state)
WRITES(4, state)

#include "../../kernels/delta/delta_replay.cl"
KERNEL_ENTRY
