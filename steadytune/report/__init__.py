"""What a run shows its user. Nothing here decides anything."""
