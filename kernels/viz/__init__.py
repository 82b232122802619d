"""Pictures of a schedule, as Graphviz DOT."""
