"""Mixtures of experts: sorting the routes, the grouped products, and the weighted sum."""
