"""The product in Gluon, for Hopper."""
