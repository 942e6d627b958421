"""The model, its tokenizer, and the packed forward pass that gives its loss."""
