// attention_direct.cl for bfloat16 queries, which only some devices' matrix units accept.

#include "attention_direct.cl"
