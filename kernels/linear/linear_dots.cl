// linear_rows.cl for quantised weights, with integer dot products.

#include "linear_rows.cl"
