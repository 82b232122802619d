"""The Parquet store, its SQL views, the log importers and the report."""

if __name__ != "tilewright.storage":
    raise ImportError("import this package as tilewright.storage")
