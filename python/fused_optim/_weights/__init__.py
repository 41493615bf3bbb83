"""A model whose weights are in host memory, and visit the device block by block."""
