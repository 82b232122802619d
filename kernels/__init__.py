"""The compiler: from tensor expressions and schedules to callable machine code."""

if __name__ != "tilewright.kernels":
    raise ImportError("import this package as tilewright.kernels")
