// The journal from which a state is rewound (linattn/memory/slots.py).
//
//   journal  [slots, p.ring, p.entry_size], a ring with one entry for each token:
//            | k [Hk, K] | what the token wrote [Hv, V] | g [Hv, gates] | padding | convolution input |

#include "spans.h"

// Where the entry of the span's token t starts. t may be as low as -p.ring.
INLINE int journal_entry(CONTEXT Span span, int t) {
    return (span.row * p.ring + (span.cursor + span.before + t + p.ring) % p.ring) * p.entry_size;
}

#define JOURNAL_WRITTEN (p.key_heads * K)
#define JOURNAL_GATES (JOURNAL_WRITTEN + p.heads * V)
#define JOURNAL_INPUTS (p.entry_size - p.channels)
