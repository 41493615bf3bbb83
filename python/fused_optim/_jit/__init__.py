"""From a Python function to loaded kernels: trace it, write C++, compile, cache."""
