"""Runs programs: the interpreter, residence, the real machine and the counting one."""
