"""Stepping from autograd's hooks."""
