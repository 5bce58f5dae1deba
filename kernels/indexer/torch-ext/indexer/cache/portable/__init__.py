"""The one implementation of the cache functions, in Triton."""
