"""Block-sparse attention in Gluon, for sm_90."""
