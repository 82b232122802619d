"""Running PTX through the CUDA driver."""
