"""Layouts, DTensors and lists of tensors. Nothing here knows of an optimizer."""
