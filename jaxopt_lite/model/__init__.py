"""Infer the role, axes and depth of each parameter, and select parameters by path or role."""
