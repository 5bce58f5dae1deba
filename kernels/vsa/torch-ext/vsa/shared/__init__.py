"""Triton functions that both paths use: pooling, selection, planning and the epilogues."""
