"""Each row's largest scores."""
