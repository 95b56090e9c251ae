// The heads of a launch. It takes p.key_heads of the call's p.all_key_heads, from p.first_key_head on, each with
// p.sharing value heads. A unit is one value head of one chunk, and a key unit is one key head of it.

#include "../include/spans.h"

#define HEADS (p.key_heads * p.sharing)
#define FORWARD 0
#define REVERSE 1

// The place of a token's head among the call's own [tokens, value heads], and [tokens, key heads].
#define TOKEN_HEAD(span, t, unit) (((span).first + (t)) * p.all_key_heads * p.sharing + p.first_key_head * p.sharing + (unit) % HEADS)
#define TOKEN_KEY_HEAD(span, t, key_unit) (((span).first + (t)) * p.all_key_heads + p.first_key_head + (key_unit) % p.key_heads)
