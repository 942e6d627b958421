"""Fixes for other people's training scripts. Each file imports nothing from steadytune and can be copied alone."""
