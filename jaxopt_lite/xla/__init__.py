"""Compiler hints and platform-specific choices. No transform, optimizer or wrapper imports this package.

`matmul` changes results by its precision, and `reductions` by its order of summation. The rest preserves values.
"""

from jaxopt_lite.xla.batching import any_over_batch, map_in_batches
from jaxopt_lite.xla.hints import DynamicIndex, can_sum_in_place, materialize, prevent_cse, reuse_buffer
from jaxopt_lite.xla.matmul import get_batch_limit, get_matmul_precision, round_matmul_operand
from jaxopt_lite.xla.ordering import OrderingToken, TokenChain
from jaxopt_lite.xla.platform import use_accelerator_code_path
from jaxopt_lite.xla.reductions import (
    InputBuffers,
    get_overflow_scale,
    sum_layer_squares,
    sum_leaves,
    sum_squares_safely,
)

__all__ = [
    "DynamicIndex",
    "InputBuffers",
    "OrderingToken",
    "TokenChain",
    "any_over_batch",
    "can_sum_in_place",
    "get_batch_limit",
    "get_matmul_precision",
    "get_overflow_scale",
    "map_in_batches",
    "materialize",
    "prevent_cse",
    "reuse_buffer",
    "round_matmul_operand",
    "sum_layer_squares",
    "sum_leaves",
    "sum_squares_safely",
    "use_accelerator_code_path",
]
