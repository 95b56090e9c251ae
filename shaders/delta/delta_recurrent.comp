// The Vulkan interface of kernels/delta/delta_recurrent.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int ALIGNED = 1;
layout(constant_id = 9) const int GATES = 1;
layout(constant_id = 10) const int DELTA = 1;
layout(constant_id = 11) const int LANES = 16;
layout(constant_id = 12) const int DEPTH = 16;
layout(constant_id = 13) const int OWN = 1;
layout(constant_id = 14) const int TOKENS = 16;
layout(constant_id = 15) const int UNROLLED = 1;
layout(constant_id = 16) const int JOURNALS = 1;
layout(constant_id = 17) const int q_type = 1;
layout(constant_id = 18) const int k_type = 1;
layout(constant_id = 19) const int v_type = 1;
layout(constant_id = 20) const int g_type = 1;
layout(constant_id = 21) const int beta_type = 1;
layout(constant_id = 22) const int skip_type = 1;
layout(constant_id = 23) const int initial_type = 1;
layout(constant_id = 24) const int spans_type = 1;
layout(constant_id = 25) const int result_type = 1;
layout(constant_id = 26) const int journal_type = 1;
layout(constant_id = 27) const int state_type = 1;
layout(constant_id = 28) const int queries_length = 1;
layout(constant_id = 29) const int keys_length = 1;
layout(constant_id = 30) const int row_decays_length = 1;
layout(constant_id = 31) const int gates_length = 1;
layout(constant_id = 32) const int values_length = 1;
layout(constant_id = 33) const int outputs_length = 1;
layout(constant_id = 34) const int written_length = 1;
layout(constant_id = 35) const int exchange_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int q_at;
    int k_at;
    int v_at;
    int g_at;
    int beta_at;
    int skip_at;
    int initial_at;
    int spans_at;
    int result_at;
    int journal_at;
    int state_at;
    int key_heads;
    int heads;
    int key_stride;
    int value_stride;
    int padded_chunk;
    int fresh;
    int ring;
    int entry_size;
    float scale;
} p;
READS(0, q)
READS(1, k)
READS(2, v)
READS(3, g)
READS(4, beta)
READS(5, skip)
READS(6, initial)
READS(7, spans)
WRITES(8, result)
WRITES(9, journal)
WRITES(10, state)
shared float4 queries[queries_length];
shared float4 keys[keys_length];
shared float4 row_decays[row_decays_length];
shared float4 gates[gates_length];
shared float values[values_length];
shared float outputs[outputs_length];
shared float written[written_length];
shared float exchange[exchange_length];

#include "../../kernels/delta/delta_recurrent.cl"
KERNEL_ENTRY
