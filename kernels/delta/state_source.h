// `state` is [slots, heads, K, V]. With p.fresh, a sequence's first span starts from `initial`
// instead, or from zeros if that is absent.

#define STARTS_FRESH(span) (p.fresh != 0 && span.before == 0)
#define LD_STATE(span, i) (STARTS_FRESH(span) ? (HAS(initial) ? LD(initial, i) : 0.0f) : LD(state, i))
#define LD_STATE_QUAD(fresh, i, n) \
    ((fresh) ? LD_QUAD(initial, i, HAS(initial) ? (n) : 0) : LD_QUAD(state, i, n))
