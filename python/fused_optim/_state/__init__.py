"""The formats of state, and making, checking, placing and reporting it."""
