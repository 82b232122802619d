"""Code generation: from a loop program to LLVM IR and machine code."""
