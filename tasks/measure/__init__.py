"""Building candidates and timing them, here or on remote devices. Needs only NumPy and llvmlite, and Dask if remote."""
