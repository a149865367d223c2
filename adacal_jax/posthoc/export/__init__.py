"""Records an array formula as a graph, and writes that graph as SQL or ONNX."""
