"""The gradients of sparse prefill; `rounds` has the method."""
