"""The product of a few rows by warp-level MMA, which the Hopper and Ampere paths share."""
