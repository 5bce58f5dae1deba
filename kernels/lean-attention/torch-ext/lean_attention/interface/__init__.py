"""The attention function that Transformers calls. It never imports Transformers."""
