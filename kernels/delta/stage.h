// What the chunk stages share. Each span is one chunk of at most p.chunk tokens.
//
//   q, k  [tokens, key_heads, key_width], with p.key_stride between tokens
//   v     [tokens, heads, value_width], with p.value_stride between tokens
//   G     [tokens, heads, gates], where gates is 1 or key_width
//   M, P  [tokens, heads, chunk]; U, Vn [tokens, heads, value_width]; Wk [tokens, heads, key_width]

#include "../include/gates.h"
#include "../include/spans.h"

#define KEY_AT(token, head) ((token) * p.key_stride + (head) / (p.heads / p.key_heads) * p.key_width)
#define HEAD_AT(token, head, width) (((token) * p.heads + (head)) * (width))
#define GATE_AT(token, head, row) (HEAD_AT(token, head, p.gates) + (p.gates > 1 ? (row) : 0))

// After strong gates G is too large for float32 to resolve weak ones, so within a layer it comes
// with its rounding error, G_low.
#define G_SINCE(i, j, head, row)                                         \
    gate_difference(LD(G, GATE_AT(i, head, row)), LD(G, GATE_AT(j, head, row)), \
                    HAS(G_low) ? LD(G_low, GATE_AT(i, head, row)) - LD(G_low, GATE_AT(j, head, row)) : 0.0f)

INLINE float gate_difference(float later, float earlier, float low) {
    PRECISE float difference = (later - earlier) + low;
    return difference;
}

// The invocation's place in a grid of [spans, rows, heads, width].
struct Place {
    Span span;
    int i;
    int head;
    int column;
};
#ifndef GLSL
typedef struct Place Place;
#endif

INLINE Place locate(CONTEXT int rows, int width) {
    Place place;
    place.column = GLOBAL_ID % width;
    place.head = GLOBAL_ID / width % p.heads;
    place.i = GLOBAL_ID / width / p.heads % rows;
    place.span = load_span(PASS GLOBAL_ID / width / p.heads / rows);
    return place;
}
