"""Time `roles` on trees of 1,000, 10,000 and 100,000 leaves."""

import timeit
from functools import partial

import jax
from trees import create_transformer_shapes

import jaxopt_lite as jo

if __name__ == "__main__":
    for layer_count in (83, 833, 8333):
        shapes = create_transformer_shapes(layer_count, width=32, vocabulary_size=256, context_length=64)
        params = {path: jax.ShapeDtypeStruct(shape, "float32") for path, shape in shapes.items()}
        # Only the first call is timed, because `roles` caches its result.
        seconds = timeit.timeit(partial(jo.roles, params), number=1)
        print(f"{len(params):,} leaves: {seconds:.3f} s")
