"""The Gluon path of the gradients and of variable-length attention."""
