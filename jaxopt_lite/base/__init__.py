"""Utilities for every layer: frozen records, argument validation, pytrees by path, sharding and numerics."""
