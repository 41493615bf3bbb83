"""Turning the optimizer of another library into ours."""
