"""DeepSpeed's ZeRO: its files, its engine, and the private attributes that the engine needs."""
