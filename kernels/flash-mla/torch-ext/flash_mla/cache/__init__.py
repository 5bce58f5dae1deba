"""The paged FP8 and FP4 caches: their formats, and making, filling and reading them."""
