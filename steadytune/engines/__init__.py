"""How a step is spread over devices. The loop sees only `base.Engine`."""
