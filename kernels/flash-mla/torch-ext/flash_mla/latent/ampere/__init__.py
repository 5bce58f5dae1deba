"""The Gluon path of NVIDIA's cards without wgmma: warp-level MMA, ldmatrix and cp.async, in 99 KiB or more."""
