"""The whole operator: a coarse branch between the blocks' means, which also selects for the sparse one."""
