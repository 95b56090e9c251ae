// The Vulkan interface of kernels/linear/embedding.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int LOW = 1;
layout(constant_id = 7) const int HIGH = 1;
layout(constant_id = 8) const int SCALES = 1;
layout(constant_id = 9) const int ZERO = 1;
layout(constant_id = 10) const int TABLE = 1;
layout(constant_id = 11) const int ALIGNED = 1;
layout(constant_id = 12) const int MANTISSAS = 1;
layout(constant_id = 13) const int SHARED_WORDS = 1;
layout(constant_id = 14) const int ids_type = 1;
layout(constant_id = 15) const int weight_type = 1;
layout(constant_id = 16) const int codebook_type = 1;
layout(constant_id = 17) const int result_type = 1;
layout(constant_id = 18) const int shared_codebook_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int ids_at;
    int weight_at;
    int codebook_at;
    int result_at;
    int items;
    int depth;
    int weight_stride;
    int first;
    int count;
    int total;
    float scale;
} p;
READS(0, ids)
READS(1, weight)
READS(2, codebook)
WRITES(3, result)
shared uint shared_codebook[shared_codebook_length];

#include "../../kernels/linear/embedding.cl"
KERNEL_ENTRY
