// The Vulkan interface of kernels/conv/conv_state_recall.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 1) const int GROUP = 1;
layout(constant_id = 2) const int SUBGROUP = 1;
layout(constant_id = 3) const int TILE = 16;
layout(constant_id = 4) const int PIECE = 161616;
layout(constant_id = 5) const int journal_type = 1;
layout(constant_id = 6) const int cursor_type = 1;
layout(constant_id = 7) const int known_type = 1;
layout(constant_id = 8) const int next_state_type = 1;
layout(constant_id = 9) const int next_cursor_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int journal_at;
    int cursor_at;
    int known_at;
    int next_state_at;
    int next_cursor_at;
    int items;
    int channels;
    int past;
    int slots;
    int journal_stride;
} p;
READS(0, journal)
READS(1, cursor)
READS(2, known)
WRITES(3, next_state)
WRITES(4, next_cursor)

#include "../../kernels/conv/conv_state_recall.cl"
KERNEL_ENTRY
