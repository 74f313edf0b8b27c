"""Infer a model's structure from the jaxpr of its forward pass."""

from jaxopt_lite.model.jaxpr.model_analysis import ModelAnalysis, read_model

__all__ = ["ModelAnalysis", "read_model"]
