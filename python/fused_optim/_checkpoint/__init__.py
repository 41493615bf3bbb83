"""Loading and exporting state dicts, and pickling."""
