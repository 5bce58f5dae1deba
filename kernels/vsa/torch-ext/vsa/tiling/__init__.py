"""Between a grid of tokens in raster order and its padded tiles."""
