"""What the user asked for: groups, keywords, and the description of each rule."""
