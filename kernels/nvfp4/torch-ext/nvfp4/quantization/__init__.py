"""To NVFP4 and back, and between the layouts of its scales."""
