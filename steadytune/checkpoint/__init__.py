"""Training state on disk, in one format for every engine."""
