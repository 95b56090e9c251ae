// The Vulkan interface of kernels/delta/delta_verify.cl, written by tools/build_shaders.py.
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
layout(constant_id = 12) const int NORM = 1;
layout(constant_id = 13) const int GATES = 1;
layout(constant_id = 14) const int DELTA = 1;
layout(constant_id = 15) const int COLUMNS = 64;
layout(constant_id = 16) const int TOKENS = 16;
layout(constant_id = 17) const int x_type = 1;
layout(constant_id = 18) const int conv_state_type = 1;
layout(constant_id = 19) const int conv_weight_type = 1;
layout(constant_id = 20) const int conv_bias_type = 1;
layout(constant_id = 21) const int g_type = 1;
layout(constant_id = 22) const int beta_type = 1;
layout(constant_id = 23) const int skip_type = 1;
layout(constant_id = 24) const int spans_type = 1;
layout(constant_id = 25) const int result_type = 1;
layout(constant_id = 26) const int next_state_type = 1;
layout(constant_id = 27) const int state_type = 1;
layout(constant_id = 28) const int journal_type = 1;
layout(constant_id = 29) const int qkv_length = 1;
layout(constant_id = 30) const int partial_length = 1;
layout(constant_id = 31) const int totals_length = 1;
layout(constant_id = 32) const int gates_length = 1;
layout(constant_id = 33) const int sizes_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int conv_state_at;
    int conv_weight_at;
    int conv_bias_at;
    int g_at;
    int beta_at;
    int skip_at;
    int spans_at;
    int result_at;
    int next_state_at;
    int state_at;
    int journal_at;
    int channels;
    int lead;
    int tokens;
    int key_heads;
    int heads;
    int ring;
    int entry_size;
    float scale;
} p;
READS(0, x)
READS(1, conv_state)
READS(2, conv_weight)
READS(3, conv_bias)
READS(4, g)
READS(5, beta)
READS(6, skip)
READS(7, spans)
WRITES(8, result)
WRITES(9, next_state)
WRITES(10, state)
WRITES(11, journal)
shared float qkv[qkv_length];
shared float4 partial[partial_length];
shared float4 totals[totals_length];
shared float2 gates[gates_length];
shared uint sizes[sizes_length];

#include "../../kernels/delta/delta_verify.cl"
KERNEL_ENTRY
