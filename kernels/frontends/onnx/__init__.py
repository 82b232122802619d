"""ONNX models: reading a file, and translating each node into operators of the library."""
