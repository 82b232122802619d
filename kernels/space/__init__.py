"""Rules that derive a design space, and an analytical default, from any expression."""
