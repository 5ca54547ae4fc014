"""Graphs and programs: what they are made of, and how a jaxpr becomes one."""
