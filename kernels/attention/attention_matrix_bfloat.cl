// attention_matrix.cl with bfloat16 operands. A shader's matrix types are fixed when it is built,
// and only some devices accept these, so it is a kernel of its own.

#include "attention_matrix.cl"
