import os

import torch

# Triton then runs kernels in NumPy. It reads this as it is imported, which transformers may do before conftest.py runs.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
