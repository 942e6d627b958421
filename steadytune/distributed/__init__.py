"""The ranks of a run: how they agree, stop together, and notice one that has failed."""
