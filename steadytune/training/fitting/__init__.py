"""--auto_fit: measures what a micro-batch costs on the device, chooses what fits, and backs off if memory runs out."""
