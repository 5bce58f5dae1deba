"""What the two Gluon paths share. Their tensors hold one element for each thread."""
