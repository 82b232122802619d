"""Racing kernels against the libraries and against the limits of the machine."""
