"""Prefect flows, and the tasks that wrap the stages."""

if __name__ != "tilewright.flows":
    raise ImportError("import this package as tilewright.flows")
