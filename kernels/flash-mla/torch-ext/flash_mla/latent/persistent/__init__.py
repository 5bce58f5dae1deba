"""What the Gluon paths share: how workers divide the keys, find them, and store and merge their results."""
