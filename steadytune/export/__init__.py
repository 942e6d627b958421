"""Models and adapters for other tools, and the files that go with them."""
