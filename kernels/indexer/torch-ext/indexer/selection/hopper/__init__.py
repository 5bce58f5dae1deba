"""The Gluon kernel, with clusters for few rows."""
