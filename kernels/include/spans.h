// The table `spans` (linattn/operators/slabs.py): each row is a run of one sequence's tokens.
// A launch serves calls of several sizes, so its last rows may be idle, with no tokens and `left` 0.

struct Span {
    int first;     // its first token, counted from where the launch's bindings start
    int count;
    int before;    // its sequence's tokens in this call before the run
    int after;     // and after it
    int chunk;     // the run's first chunk in the chunk-padded scratch
    int left;      // the rows from this one on that are not idle
    int row;       // its sequence's slot
    int cursor;    // the journal's entry for that sequence's first token in this call
    int past_row;  // the row of the convolution state that the call reads
    int next_row;  // and the one that it writes
};
#ifndef GLSL
typedef struct Span Span;
#endif

INLINE Span load_span(CONTEXT int index) {
    const uint4 tokens = LDW4(spans, 12 * index), places = LDW4(spans, 12 * index + 8);
    const uint2 order = LDW2(spans, 12 * index + 4);
    Span span;
    span.first = to_int(tokens.x);
    span.count = to_int(tokens.y);
    span.before = to_int(tokens.z);
    span.after = to_int(tokens.w);
    span.chunk = to_int(order.x);
    span.left = to_int(order.y);
    span.row = to_int(places.x);
    span.cursor = to_int(places.y);
    span.past_row = to_int(places.z);
    span.next_row = to_int(places.w);
    return span;
}
