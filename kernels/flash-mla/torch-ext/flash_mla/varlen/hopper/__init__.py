"""Variable-length attention in Gluon. In each program one warpgroup feeds two others by TMA; see `protocol`."""
