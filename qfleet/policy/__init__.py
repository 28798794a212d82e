"""A saved policy: loading it, playing it and writing it as ONNX."""
