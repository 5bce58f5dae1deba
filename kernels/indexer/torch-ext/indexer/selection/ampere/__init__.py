"""The Gluon kernel, with one program for each row."""
