// attention_split.cl for Q_INT8, with q . k in integer dot products.

#include "attention_split.cl"
