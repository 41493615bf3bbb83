"""State that leaves the GPU."""
