"""Writing and gathering the FP8 key cache."""
