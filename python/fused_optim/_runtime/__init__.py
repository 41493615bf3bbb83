"""Threads, signals, CUDA graphs, host memory, other libraries, and every use of a torch private."""
