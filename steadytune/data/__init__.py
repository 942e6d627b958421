"""Files to conversations, to tokens and labels, to the packed micro-batches of each step."""
