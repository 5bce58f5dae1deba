"""Each query's score for each key."""
