"""The processes that compile and run candidates, where a crash or a hang costs one trial."""
