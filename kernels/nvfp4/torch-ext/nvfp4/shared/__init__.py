"""Triton functions that every path launches."""
