"""From a graph of tensors, whichever front end made it, to kernels in order with their buffers."""
