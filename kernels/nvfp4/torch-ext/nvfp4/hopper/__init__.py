"""The product in Gluon, for Hopper. Import it only where `_runtime.hopper_allowed` holds."""
