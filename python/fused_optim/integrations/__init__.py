"""One module for each framework: transformers, lightning, timm and axolotl.

Each module imports its framework, and nothing else in the package does.
"""
