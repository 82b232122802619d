"""The CUDA back end: rules, lowering, PTX and the driver. It shares the loop IR and the maths with the CPU."""
