"""The grouped product on Hopper."""
