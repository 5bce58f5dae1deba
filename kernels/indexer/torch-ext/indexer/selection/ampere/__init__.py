"""The Gluon kernel."""
