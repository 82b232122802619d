"""Lowering: from a schedule to a loop program over flat buffers."""
