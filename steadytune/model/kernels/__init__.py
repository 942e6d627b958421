"""Attention, the loss and the fused layers, each with a plain reference."""
