"""From a schedule to what each thread of each kernel does."""
