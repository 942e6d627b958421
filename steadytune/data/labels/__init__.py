"""Conversations to tokens, and the choice of those that carry loss."""
