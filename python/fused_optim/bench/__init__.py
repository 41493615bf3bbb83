"""The benchmark: `python -m fused_optim.bench --help`."""
