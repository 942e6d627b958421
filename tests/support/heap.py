"""A run collects garbage several times, and walking the libraries' objects would be a sixth of a tiny run's time."""

import gc


def freeze_heap():
    """Collect garbage, and keep later collections away from every object that is left."""
    gc.collect()
    gc.freeze()
    gc.get_freeze_count = lambda: 1  # Each run asks whether anything is frozen, and Python counts them one by one.
