"""ONNX Runtime's execution providers, which is how NPUs are reached."""
