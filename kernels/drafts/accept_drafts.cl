// result[i] = the rows from i on, one after another, whose token is their draft. A negative draft ends the run.
//
//   tokens, drafts, result [p.items]
//
// An invocation owns a row.

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    int end = GLOBAL_ID;
    while (end < p.items && LDI(drafts, end) >= 0 && LDI(drafts, end) == LDI(tokens, end)) end++;
    STW(result, GLOBAL_ID, to_uint(end - GLOBAL_ID));
}
