"""What differs by operating system: cores, memory, the kind of machine, locks and guard pages."""
