"""Each front end translates one kind of program into a graph of tensors, and does nothing else."""
