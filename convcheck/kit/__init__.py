"""ONNX's own operator cases, for any backend."""
