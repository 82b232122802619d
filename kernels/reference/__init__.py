"""What a kernel must compute: inputs, expected outputs and tolerances, all from the expression and NumPy."""
