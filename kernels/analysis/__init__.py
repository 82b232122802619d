"""What can be told about a workload from its expression alone."""
