"""Does once, in the fork server, what each rank would otherwise do for itself. The server imports this last."""

import deepspeed
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tests.support.heap import freeze_heap

assert deepspeed.ops.__compatible_ops__  # The first read probes the machine, which takes seconds.
get_checkpoint_conversion_mapping("llama")  # The first call compiles the patterns of every family.
freeze_heap()
