"""The Gluon path for Hopper: the streaming kernel, and one of its own for MLA."""
