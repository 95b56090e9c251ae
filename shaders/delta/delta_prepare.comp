// The Vulkan interface of kernels/delta/delta_prepare.cl, written by tools/build_shaders.py.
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
layout(constant_id = 10) const int K = 64;
layout(constant_id = 11) const int V = 64;
layout(constant_id = 12) const int KP = 64;
layout(constant_id = 13) const int VP = 64;
layout(constant_id = 14) const int NORM = 1;
layout(constant_id = 15) const int CHUNK = 16;
layout(constant_id = 16) const int LANES = 16;
layout(constant_id = 17) const int RUN = 1;
layout(constant_id = 18) const int x_type = 1;
layout(constant_id = 19) const int conv_state_type = 1;
layout(constant_id = 20) const int conv_weight_type = 1;
layout(constant_id = 21) const int conv_bias_type = 1;
layout(constant_id = 22) const int k_type = 1;
layout(constant_id = 23) const int v_type = 1;
layout(constant_id = 24) const int spans_type = 1;
layout(constant_id = 25) const int prepared_type = 1;
layout(constant_id = 26) const int factors_type = 1;
layout(constant_id = 27) const int next_state_type = 1;
layout(constant_id = 28) const int journal_type = 1;
layout(constant_id = 29) const int partial_length = 1;
layout(constant_id = 30) const int multipliers_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int conv_state_at;
    int conv_weight_at;
    int conv_bias_at;
    int k_at;
    int v_at;
    int spans_at;
    int prepared_at;
    int factors_at;
    int next_state_at;
    int journal_at;
    int channels;
    int lead;
    int tokens;
    int key_heads;
    int heads;
    int ring;
    int entry_size;
} p;
READS(0, x)
READS(1, conv_state)
READS(2, conv_weight)
READS(3, conv_bias)
READS(4, k)
READS(5, v)
READS(6, spans)
WRITES(7, prepared)
WRITES(8, factors)
WRITES(9, next_state)
WRITES(10, journal)
shared float partial[partial_length];
shared float multipliers[multipliers_length];

#include "../../kernels/delta/delta_prepare.cl"
KERNEL_ENTRY
