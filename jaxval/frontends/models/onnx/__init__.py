"""ONNX files, with the operators that ONNX Runtime adds."""
