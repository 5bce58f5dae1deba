"""Decode attention over block tables, with FlashAttention's interface."""
