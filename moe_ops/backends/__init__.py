"""The kernels behind the operators, and the choice among them."""
