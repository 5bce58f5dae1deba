"""The paged FP8 caches: their formats, and making, filling and reading them."""
