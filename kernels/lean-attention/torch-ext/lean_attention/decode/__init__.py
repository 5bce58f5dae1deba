"""Decode attention, by Lean or by split-K."""
