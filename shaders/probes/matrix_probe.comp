// The Vulkan interface of kernels/probes/matrix_probe.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int LAYOUT = 1;
layout(constant_id = 7) const int places_type = 1;
layout(constant_id = 8) const int numbered_length = 1;
layout(constant_id = 9) const int identity_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int places_at;
} p;
WRITES(0, places)
shared uint4 numbered[numbered_length];
shared uint4 identity[identity_length];

#include "../../kernels/probes/matrix_probe.cl"
KERNEL_ENTRY
