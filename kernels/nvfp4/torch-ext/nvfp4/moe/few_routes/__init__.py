"""Routes too few to be worth sorting, which the Hopper and Ampere paths share."""
