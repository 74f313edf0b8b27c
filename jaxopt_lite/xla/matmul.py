"""The precision and batch size of matrix products on each platform. The precision changes results, by rounding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lite.xla.platform import is_cpu_target


def get_batch_limit(accelerator_limit: int) -> int:
    """Return the maximum element count of a batch of matrices. On a CPU, a batch fits the cache."""
    return 2**19 if is_cpu_target() else accelerator_limit


def round_matmul_operand(x: Array) -> Array:
    """Round `x` to bfloat16. Its dtype stays float32 on a CPU without fast bfloat16 products."""
    if is_cpu_target() and "AVX512_ICL" in np.show_config("dicts")["SIMD Extensions"].get("not found", ()):
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return x.astype(jnp.bfloat16)


def get_matmul_precision(dtype: Any) -> str:
    """Return three bfloat16 passes where the device supports them. `"highest"` does not use its tensor cores."""
    precedes_ampere = getattr(jax.devices()[0], "compute_capability", "").startswith(("5.", "6.", "7."))
    return "highest" if dtype != jnp.float32 or is_cpu_target() or precedes_ampere else "BF16_BF16_F32_X3"
