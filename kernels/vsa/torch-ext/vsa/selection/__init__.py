"""Which key blocks each query block attends to, from scores, a mask or a caller's indices."""
