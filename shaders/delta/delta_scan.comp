// The Vulkan interface of kernels/delta/delta_scan.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int KP = 64;
layout(constant_id = 9) const int CHUNK = 16;
layout(constant_id = 10) const int BLOCK = 1;
layout(constant_id = 11) const int BY_ROW = 1;
layout(constant_id = 12) const int DELTA = 1;
layout(constant_id = 13) const int COLUMNS = 64;
layout(constant_id = 14) const int ALIGNED = 1;
layout(constant_id = 15) const int LEAN = 1;
layout(constant_id = 16) const int prepared_type = 1;
layout(constant_id = 17) const int solved_type = 1;
layout(constant_id = 18) const int weights_type = 1;
layout(constant_id = 19) const int skip_type = 1;
layout(constant_id = 20) const int initial_type = 1;
layout(constant_id = 21) const int spans_type = 1;
layout(constant_id = 22) const int faded_type = 1;
layout(constant_id = 23) const int result_type = 1;
layout(constant_id = 24) const int journal_type = 1;
layout(constant_id = 25) const int state_type = 1;
layout(constant_id = 26) const int s_length = 1;
layout(constant_id = 27) const int queries_length = 1;
layout(constant_id = 28) const int keys_length = 1;
layout(constant_id = 29) const int matrices_length = 1;
layout(constant_id = 30) const int residuals_length = 1;
layout(constant_id = 31) const int written_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int prepared_at;
    int solved_at;
    int weights_at;
    int skip_at;
    int initial_at;
    int spans_at;
    int faded_at;
    int result_at;
    int journal_at;
    int state_at;
    int key_heads;
    int heads;
    int fresh;
    int ring;
    int entry_size;
} p;
READS(0, prepared)
READS(1, solved)
READS(2, weights)
READS(3, skip)
READS(4, initial)
READS(5, spans)
READS(6, faded)
WRITES(7, result)
WRITES(8, journal)
WRITES(9, state)
shared float4 s[s_length];
shared float4 queries[queries_length];
shared float4 keys[keys_length];
shared float4 matrices[matrices_length];
shared float4 residuals[residuals_length];
shared float4 written[written_length];

#include "../../kernels/delta/delta_scan.cl"
KERNEL_ENTRY
