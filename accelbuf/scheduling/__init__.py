"""Turns a program into commands: what lies in which tier, and when it moves. It runs nothing."""
