// The journal from which a state is rewound (linattn/memory/slots.py).
//
//   journal  [slots, p.ring, p.entry_size], a ring with one entry for each token:
//            | k [Hk, K] | what the token wrote [Hv, V] | g [Hv, gates] | padding | convolution input |

#include "spans.h"

// Where the entry of the span's token t starts. t may be as low as -p.ring.
INLINE int journal_entry(CONTEXT Span span, int t) {
    return (span.row * p.ring + (span.cursor + span.before + t + p.ring) % p.ring) * p.entry_size;
}

// The same for token t + later, where `later` is from 0 to p.ring. One division serves all tokens after t.
INLINE int later_entry(CONTEXT Span span, int t, int later) {
    const int place = (span.cursor + span.before + t) % p.ring + later;
    return (span.row * p.ring + (place < p.ring ? place : place - p.ring)) * p.entry_size;
}

#define JOURNAL_WRITTEN (p.key_heads * K)
#define JOURNAL_GATES (JOURNAL_WRITTEN + p.heads * V)
#define JOURNAL_INPUTS (p.entry_size - p.channels)
