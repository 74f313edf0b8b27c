"""Hyperparameters: their types and ranges, `per_leaf`, and their names in other libraries."""
