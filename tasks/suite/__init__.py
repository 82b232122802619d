"""What to tune: WORKLOAD arguments, and the suite files (TOML and CSV) that list many."""
