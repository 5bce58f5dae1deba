"""Ordinary attention, with separate values, over sequences that are laid end to end."""
