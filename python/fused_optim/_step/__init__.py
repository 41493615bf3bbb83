"""Planning and running one step."""
