"""Whole models: `reading`, `importer`, `fusion` and `layers` turn an ONNX file into workloads; `model` runs them."""
