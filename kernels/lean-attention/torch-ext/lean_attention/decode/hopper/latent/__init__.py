"""MLA, whose values are the first channels of its keys, with blocks of keys in shared memory."""
