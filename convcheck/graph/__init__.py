"""The intermediate graph: ONNX held in onnx-ir, with an id and an origin on every node, and its passes."""
