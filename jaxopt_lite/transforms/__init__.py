"""Transforms that optimizers share: clipping, scaling, momentum and weight decay."""
