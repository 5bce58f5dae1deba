"""Triton functions that the portable and the Hopper path both call or launch."""
