// conv_silu.cl with GATED. It has a name of its own in profiles and in the check's reports.

#include "conv_silu.cl"
