"""ONNX files and bundles."""
