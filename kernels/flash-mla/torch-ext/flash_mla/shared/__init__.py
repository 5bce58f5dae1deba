"""Triton functions that both paths use, and their launches."""
