"""Files to rows, and rows of any known shape to conversations."""
