"""NumPy's functions, in terms of the operator library and of one another. Importing a module registers its own."""

from tilewright.kernels.frontends.numpy.functions import builtins, creation, movement, numerics, products, reductions

__all__ = ["builtins", "creation", "movement", "numerics", "products", "reductions"]
