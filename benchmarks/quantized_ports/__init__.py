"""Quantized ports of trained models, made by the quantizers of ONNX Runtime and TensorFlow."""
