"""Turns a traced function into steps that fit a budget. Touches no data."""
