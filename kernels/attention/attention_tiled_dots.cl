// attention_tiled.cl for Q_INT8, with Q K^T in integer dot products. The queries' codes stay in the
// shared array `query_codes`, and a page's keys pass through `stage` whole.

#include "attention_tiled.cl"
