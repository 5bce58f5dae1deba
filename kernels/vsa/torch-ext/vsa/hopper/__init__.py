"""Block-sparse attention in Gluon, for sm_90. Import it only once `_runtime.hopper_allowed` agrees."""
