// The journal from which a state is rewound (linattn/operators/journal.py).
//
//   journal  [rows, p.slots, p.journal_stride], a ring with one slot for each token:
//            | k [Hk, K] | what the token wrote [Hv, V] | g [Hv, gates] | padding | convolution input |
//   cursor   [rows], the slot of each sequence's first token in this call

INLINE int journal_slot(CONTEXT int row, int position) {
    return (row * p.slots + (LDI(cursor, row) + position) % p.slots) * p.journal_stride;
}

#define JOURNAL_WRITTEN (p.key_heads * K)
#define JOURNAL_GATES (JOURNAL_WRITTEN + p.heads * V)
#define JOURNAL_INPUTS (p.journal_stride - p.channels)
