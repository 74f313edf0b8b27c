"""Report the norms of gradients, updates and parameters."""

from dataclasses import KW_ONLY
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.base.mesh import reshard_array
from jaxopt_lite.base.numerics import safe_sqrt
from jaxopt_lite.base.tree import Tree
from jaxopt_lite.engine import (
    Context,
    StageResult,
    State,
    Updates,
    Wrapper,
    get_entry,
    layer_norms,
    make_constructor,
    merge_states,
)
from jaxopt_lite.engine.context import GlobalNorm, GradientSizes
from jaxopt_lite.engine.manual_axes import AxisName, get_reduction_axes, mark_device_local
from jaxopt_lite.engine.state_spec import LAYER_RMS, MetricsSpec
from jaxopt_lite.wrappers.accumulate import get_accumulated_paths


class Monitor(Wrapper):
    """Add `grad_norm`, `update_norm` and `param_norm` to `metrics`, and each leaf's `grad_rms/<path>`,
    `update_rms/<path>` and `param_rms/<path>`, with one value for each stacked layer.

    The metrics describe the last step that was not skipped: the gradient passed to `tx` (under `accumulate`, the mean
    of the window), the update before rounding to 16 bits, and the parameters before the update. Frozen leaves are
    excluded.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        axis_name: Inside `shard_map`, the mesh axes that shard each layer, or `()` for device-local parameters.

    >>> tx, params = jo.monitor(jo.sgd(0.5)), {"kernel": jnp.ones((2, 2))}
    >>> float(jo.metrics(tx.update(params, tx.init(params), params)[1])["update_rms/kernel"])
    0.5
    """

    _: KW_ONLY
    axis_name: AxisName = None

    name = "monitor"
    metric_names = ("grad_norm", "update_norm", "param_norm")

    def init_state(self, ctx: Context) -> State:
        def create_zeros(*shape: int) -> Array:
            return mark_device_local(jnp.zeros(shape, jnp.float32), self.axis_name, ctx)

        layer_rms = {
            leaf.path: create_zeros(len(self.metric_names), *(leaf.shape[axis] for axis in leaf.axes.stack))
            for leaf in map(ctx.get_leaf, ctx.paths)
        }
        entries: State = {key: create_zeros() for key in self.metric_names}
        if layer_rms:
            entries[LAYER_RMS] = MetricsSpec(layer_rms)
        return merge_states(entries, super().init_state(ctx))

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        if ctx.params is None:
            raise ValueError("monitor needs the parameters. Call update(grads, state, params).")
        params = {path: jnp.asarray(ctx.params[path].value) for path in ctx.paths}
        result, gradient_sizes = self._run_wrapped(updates, state, ctx)
        new_updates, update_squares, param_squares = layer_norms.measure_updates(result.updates, params, ctx)
        gradient_squares = {path: x for sizes in gradient_sizes for path, x in sizes.layer_squares.items()}
        layer_squares = [
            {path: self._sum_over_shards(x, params[path]) for path, x in squares.items()}
            for squares in (gradient_squares, update_squares, param_squares)
        ]
        grad_norm = reduce(jnp.hypot, (sizes.norm for sizes in gradient_sizes))
        update_norm, param_norm = map(_compute_total_norm, layer_squares[1:])

        select_metric = (ctx.predicate & result.predicate).select_metric
        entries: State = {
            key: select_metric(norm.astype(jnp.float32), get_entry(state, key))
            for key, norm in zip(self.metric_names, (grad_norm, update_norm, param_norm), strict=True)
        }
        if ctx.paths:
            previous_rms = Tree(get_entry(state, LAYER_RMS))
            if previous_rms.values.keys() != params.keys():
                raise ValueError("monitor's state was initialized for other leaves. Convert it with jo.restore.")
            layer_rms = {
                path: select_metric(self._compute_layer_rms(path, layer_squares, param, ctx), previous_rms.values[path])
                for path, param in params.items()
            }
            entries[LAYER_RMS] = previous_rms.unflatten(layer_rms)
        return result._replace(updates=new_updates, entries=result.entries | entries)

    def _run_wrapped(self, updates: Updates, state: State, ctx: Context) -> tuple[StageResult, list[GradientSizes]]:
        """Run `tx`, and measure its gradients. Each `accumulate` in `tx` measures its mean through `norm_hooks`."""
        accumulated_paths = get_accumulated_paths(self.wrapped, ctx)
        direct_gradients = {path: g for path, g in updates.items() if path not in accumulated_paths}
        norm, layer_squares = self._measure_gradients(direct_gradients, ctx)
        child_context = ctx.replace(known_norm=norm, norm_hooks=(*ctx.norm_hooks, self._measure_gradients))
        result = self.wrapped.transform_and_scale(updates, state, child_context)
        hook_index = len(ctx.norm_hooks)
        accumulated_sizes = [sizes[hook_index] for sizes in result.hook_results]
        return result, [GradientSizes(norm.value, layer_squares), *accumulated_sizes]

    def _measure_gradients(self, gradients: Updates, ctx: Context) -> tuple[GlobalNorm, Updates]:
        return layer_norms.measure_gradients(gradients, ctx, self.axis_name, self.name)

    def _sum_over_shards(self, squares: Array, param: Array) -> Array:
        axes = get_reduction_axes(param, self.axis_name, self.name)
        return reshard_array(lax.psum(squares, axes) if axes else squares, jax.P())

    def _compute_layer_rms(self, path: str, layer_squares: list[Updates], param: Array, ctx: Context) -> Array:
        """Stack the RMS of a leaf's gradient, update and parameter. A missing gradient or update counts as zero."""
        leaf = ctx.get_leaf(path)
        shard_count = lax.axis_size(get_reduction_axes(param, self.axis_name, self.name))
        element_count = leaf.count_elements(leaf.layer_axes) * shard_count
        *_, param_squares = layer_squares
        sums = jnp.stack([squares.get(path, jnp.zeros_like(param_squares[path])) for squares in layer_squares])
        return safe_sqrt(sums / max(1, element_count)).astype(jnp.float32)


monitor = make_constructor(Monitor)


def _compute_total_norm(layer_squares: Updates) -> Array:
    return safe_sqrt(sum((x.sum() for x in layer_squares.values()), jnp.float32(0)))
