"""A table of what a transformation does to each leaf."""

from jaxopt_lite.explain.rows import explain

__all__ = ["explain"]
