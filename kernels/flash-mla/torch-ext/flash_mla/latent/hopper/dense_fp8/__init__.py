"""Dense decode from a plain FP8 cache, in a kernel for few rows: widening for 64 would outlast the loads."""
