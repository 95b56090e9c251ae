// The table `spans` (linattn/operators/slabs.py): each row is a run of one sequence's tokens.

struct Span {
    int first;   // its first token, counted from the slab's
    int count;
    int row;     // its sequence, counted from the slab's first
    int before;  // that sequence's tokens in this call before the run
    int after;   // and after it
    int chunk;   // the run's first chunk in the slab's chunk-padded scratch
};
#ifndef GLSL
typedef struct Span Span;
#endif

INLINE Span load_span(CONTEXT int index) {
    const uint4 head = LDW4(spans, 8 * index);
    const uint2 tail = LDW2(spans, 8 * index + 4);
    Span span;
    span.first = to_int(head.x);
    span.count = to_int(head.y);
    span.row = to_int(head.z);
    span.before = to_int(head.w);
    span.after = to_int(tail.x);
    span.chunk = to_int(tail.y);
    return span;
}
