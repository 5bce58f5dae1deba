"""From queries to indices in one call."""
