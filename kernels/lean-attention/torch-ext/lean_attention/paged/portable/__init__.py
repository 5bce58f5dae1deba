"""Appending to pages and listing their slots, in Triton. The attention itself is that of `decode`."""
