"""Variable-length attention in Gluon, for NVIDIA's cards without wgmma."""
