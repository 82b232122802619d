"""From a schedule to a program of loops over flat buffers."""
