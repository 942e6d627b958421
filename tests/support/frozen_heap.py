"""The fork server imports this last, or garbage collection in each rank would copy the pages of every library."""

import gc

gc.freeze()
