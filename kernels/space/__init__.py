"""The automatic design space: rules that schedule any expression, putting each open choice to the search."""
