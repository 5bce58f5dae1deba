"""The Gluon path of NVIDIA's cards without wgmma."""
