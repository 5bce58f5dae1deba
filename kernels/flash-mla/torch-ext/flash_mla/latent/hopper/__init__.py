"""The Gluon path for Hopper: one persistent kernel, for which `protocol` is the place to start."""
