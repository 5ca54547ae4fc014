"""Work on the devices: admission, transfers, compiling, launch and recovery."""
