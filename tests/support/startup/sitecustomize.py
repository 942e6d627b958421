"""Python imports this as each process of the tests starts, since conftest.py puts its folder on PYTHONPATH."""

import atexit
import gc

# At the default of 700, garbage collection is a third of the time that importing torch and transformers takes.
gc.set_threshold(100_000)
atexit.register(gc.freeze)  # Or Python would walk every object several times as it exits.
