"""The grouped product by warp-level MMA, for NVIDIA's cards without wgmma."""
