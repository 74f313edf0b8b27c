"""Trace a forward pass, and annotate a model's leaves with the result."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.base.frozen import FrozenRecord, is_array
from jaxopt_lite.base.tree import PyTree, Tree, format_list
from jaxopt_lite.model.axes import infer_matrix_axes
from jaxopt_lite.model.depth import LayerPosition
from jaxopt_lite.model.jaxpr import control_flow, indexing, opaque_primitives, products
from jaxopt_lite.model.jaxpr.interpreter import AbstractValue, JaxprInterpreter
from jaxopt_lite.model.jaxpr.leaf_analysis import LeafAnalysis, analyze_uses
from jaxopt_lite.model.jaxpr.param_views import ParamView
from jaxopt_lite.model.leaf import Axes, Leaf
from jaxopt_lite.model.model import Model

_HANDLERS = control_flow.HANDLERS | indexing.HANDLERS | opaque_primitives.HANDLERS | products.HANDLERS


class ModelAnalysis(FrozenRecord):
    """The result of `read_model`."""

    findings: tuple[LeafAnalysis, ...]

    def annotate_model(self, model: Model) -> Model:
        leaves = {}
        positions = {}
        for path, analysis in self._match_leaves(model).items():
            leaf = model.leaves[path]
            leaves[path] = _apply_axes(leaf, analysis)
            if analysis.is_ambiguous:
                # Do not fall back to names, which would order the layers of a permuted stack by index.
                positions[path] = LayerPosition(None, leaf.head, leaf.depthwise)
            elif analysis.below is not None:
                positions[path] = LayerPosition(np.array(analysis.below), analysis.head, analysis.depthwise)
        return model.replace_leaves(leaves, positions)

    def _match_leaves(self, model: Model) -> dict[str, LeafAnalysis]:
        """Return the analysis of each leaf. `model` may be a subtree, such as Linen's `params` collection."""
        analyses = {analysis.path: analysis for analysis in self.findings}
        shapes = {analysis.path: analysis.shape for analysis in self.findings}
        first_path = next(iter(model.leaves), "")
        prefixes = ["", *(path.removesuffix(first_path) for path in analyses if path.endswith(f"/{first_path}"))]

        def find_missing_paths(prefix: str) -> list[str]:
            return [path for path, leaf in model.leaves.items() if shapes.get(prefix + path) != leaf.shape]

        prefix = min(prefixes, key=lambda prefix: len(find_missing_paths(prefix)))
        if missing_paths := find_missing_paths(prefix):
            raise ValueError(
                f"read_model analyzed no leaf with the path and shape of {format_list(missing_paths, 4)}. "
                f"It analyzed {format_list(analyses, 4)}. "
                "Pass the same params to read_model and the optimizer, and apply annotate outside split_complex."
            )
        return {path: analyses[prefix + path] for path in model.leaves}

    def __repr__(self) -> str:
        return f"<read_model of {len(self.findings)} leaves>"


def _apply_axes(leaf: Leaf, analysis: LeafAnalysis) -> Leaf:
    if analysis.stack is None or (analysis.outputs is None and analysis.stack == leaf.axes.stack):
        return leaf
    axes = Axes(analysis.stack, analysis.inputs or (), analysis.outputs or ())
    if leaf.axes.outputs and not axes.outputs:
        axes = infer_matrix_axes(dataclasses.replace(leaf, axes=axes), None)
    return dataclasses.replace(leaf, axes=axes)


def read_model(apply: Callable[..., Any], params: PyTree, /, *inputs: Any, **options: Any) -> ModelAnalysis:
    """Infer each leaf's axes, its depth and whether it is a head from `apply(params, *inputs, **options)`.

    Pass the result to `annotate`. The call is only traced, so nothing is allocated or changed. Roles are inferred from
    names, as are all properties of a leaf that the outputs do not depend on. If the trace does not determine the depth
    of a leaf, as in a stack that an input permutes, `layer_decay` raises for that leaf.

    Args:
        apply: The forward pass. For a model that is its own parameters, as in NNX and Equinox, `lambda m, x: m(x)`.
        params: The parameters or their shapes, with any other variables that `apply` needs.
        inputs: The other positional arguments of `apply`. An array may be a `jax.ShapeDtypeStruct`.
        options: The keyword arguments of `apply`.

    >>> params = {"last": jnp.ones((8, 2)), "first": jnp.ones((3, 8))}
    >>> analysis = jo.read_model(lambda p, x: jnp.tanh(x @ p["first"]) @ p["last"], params, jnp.ones((1, 3)))
    >>> tx = jo.annotate(jo.layer_decay(jo.muon(1e-3), 0.5), analysis)
    >>> [(row.path, row.optimizer, row.lr_factor) for row in jo.explain(tx, params).rows]
    [('first', 'muon', (0.5,)), ('last', 'adamw', (1.0,))]
    """
    if not callable(apply):
        raise TypeError(
            f"read_model takes the forward pass first and the parameters second, got a {type(apply).__name__}."
        )
    model = Model.from_params(params)
    arguments, argument_treedef = jax.tree.flatten((inputs, options))
    param_arrays = {path: x for path, x in model.tree.values.items() if _is_array_or_spec(x) or path in model.leaves}
    input_arrays = {index: x for index, x in enumerate(arguments) if _is_array_or_spec(x)}

    def apply_flat(param_tracers: list[Any], input_tracers: list[Any]) -> list[Any]:
        tree = model.tree.unflatten(model.tree.values | dict(zip(param_arrays, param_tracers, strict=True)))
        traced_arguments = dict(enumerate(arguments)) | dict(zip(input_arrays, input_tracers, strict=True))
        args, kwargs = jax.tree.unflatten(argument_treedef, traced_arguments.values())
        return [x for x in Tree(apply(tree, *args, **kwargs)).values.values() if is_array(x)]

    jaxpr = jax.make_jaxpr(apply_flat)(list(param_arrays.values()), list(input_arrays.values()))
    operands = [_create_param_value(model.leaves.get(path)) for path in param_arrays]
    # A PRNG key is not data, so that a weight with added noise is still a weight.
    operands += [AbstractValue(is_data=not _is_prng_key(x)) for x in input_arrays.values()]
    interpreter = JaxprInterpreter(model.leaves, _HANDLERS)
    results = interpreter.evaluate_jaxpr(jaxpr, operands)
    output_vertex = interpreter.graph.join_vertices([interpreter.consume_params(result).vertex for result in results])
    analyses = analyze_uses(interpreter, output_vertex)
    if model.leaves and all(analysis.below is None and not analysis.is_ambiguous for analysis in analyses):
        raise ValueError("No output of apply depends on params. apply must use its first argument.")
    return ModelAnalysis(tuple(analyses))


def _create_param_value(leaf: Leaf | None) -> AbstractValue:
    if leaf is None:
        return AbstractValue()
    axes = tuple(frozenset({axis}) for axis in range(len(leaf.shape)))
    return AbstractValue((ParamView(leaf.path, leaf.shape, axes),))


def _is_array_or_spec(value: Any) -> bool:
    return is_array(value) or isinstance(value, jax.ShapeDtypeStruct)


def _is_prng_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or (x.dtype, x.shape) == (np.uint32, (2,))
