"""From the loop IR of a thread to PTX."""
