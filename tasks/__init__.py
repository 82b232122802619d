"""The stages of tuning: spaces, search, building, timing and recording."""

if __name__ != "tilewright.tasks":
    raise ImportError("import this package as tilewright.tasks")
