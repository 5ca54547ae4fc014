"""`python -m accelbuf check`: tests and measures the devices at hand."""
