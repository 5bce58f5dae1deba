"""The Gluon kernel that the `hopper` and `ampere` paths share."""
