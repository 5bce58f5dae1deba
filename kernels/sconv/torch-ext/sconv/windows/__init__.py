"""Copying windows of inputs, into the cache or beside it."""
