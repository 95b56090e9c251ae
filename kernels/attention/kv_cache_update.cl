// Writes keys and values into pages. write_row.h has the formulas, runs.h the buffers and what an
// invocation owns, and pages.h the layout.

#include "runs.h"
#include "write_row.h"

KERNEL {
    const Row r = find_row(PASS_ONLY);
    if (r.row >= 0) write_row(PASS r);
}
