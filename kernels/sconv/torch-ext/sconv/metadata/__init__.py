"""A step's metadata, which all its layers share."""
