"""Functions that wrap a gradient transformation and return a new one."""
