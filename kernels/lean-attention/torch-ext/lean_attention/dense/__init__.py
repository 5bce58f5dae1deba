"""Decode attention over caches of [batch, kv_heads, tokens, d], read in place."""
