"""What can be done to a storage: create, pin, free, read and write."""
