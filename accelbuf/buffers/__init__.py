"""What users hold: buffers, their views and scopes, and the conversion of callers' values."""
