"""The Gluon path for Hopper: keys and values streamed through registers, or MLA's through shared memory."""
