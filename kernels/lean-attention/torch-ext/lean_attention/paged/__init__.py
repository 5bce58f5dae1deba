"""Decode attention over block tables, with the interfaces of FlashAttention and vLLM."""
