"""Which examples make up a step, and how they are packed on each rank."""
