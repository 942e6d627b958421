"""One protocol over torch (one device, DDP, FSDP2) and DeepSpeed."""
