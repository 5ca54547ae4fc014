"""How bytes get between the host and a device: one way for a CPU, one for an accelerator."""
