"""A run from start to finish: where it starts, its loop, its saves."""
