"""Running compiled kernels: loading, scratch memory, threads, the call from Python, and timing."""
