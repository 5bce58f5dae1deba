"""The Gluon path for Hopper: Lean with keys and values streamed through registers."""
