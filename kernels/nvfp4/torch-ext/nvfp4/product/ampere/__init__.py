"""The product by warp-level MMA and cp.async, for NVIDIA's cards without wgmma."""
