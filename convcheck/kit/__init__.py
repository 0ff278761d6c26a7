"""The conformance kit: runs ONNX's own operator test cases on any backend."""
