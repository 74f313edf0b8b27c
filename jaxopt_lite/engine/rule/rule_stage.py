"""Map a rule for one array over a tree. Rules depend on trees, dtypes and storage only through this package."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite import xla
from jaxopt_lite.base.frozen import get_fields, replace_fields
from jaxopt_lite.base.tree import Tree
from jaxopt_lite.engine import Context, Stage, StageResult, State, Trait, Updates, get_entry
from jaxopt_lite.engine.hyperparameters.per_leaf import has_default, per_leaf, resolve_per_leaf
from jaxopt_lite.engine.hyperparameters.types import takes_schedules
from jaxopt_lite.engine.rule.leaf_step import LeafInputs, LeafOutputs, LeafPathRequired, TraceCacheKey, step_leaf
from jaxopt_lite.engine.rule.moments import Moment
from jaxopt_lite.engine.rule.per_leaf_scalars import PerLeafScalars
from jaxopt_lite.engine.stage import increment_step
from jaxopt_lite.engine.state_spec import (
    LAST_LEARNING_RATE,
    LEAF_STEPS,
    PerLeafScalarSpec,
    PerParamSpec,
    sort_leaf_paths,
)
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import Selector, match_mask
from jaxopt_lite.precision import formats

type _MomentSpecs = dict[str, Mapping[str, Moment]]
"""The result of `Rule.moments`, by path."""

type _LeafCalls = dict[str, tuple[TraceCacheKey, LeafInputs]]
"""The static and traced arguments of `step_leaf`, by path."""


class RuleStage(Stage):
    """The transform that runs a `Rule`.

    Its state entry has one tree like the parameters for each moment, and one vector for each per-leaf scalar:
    `{"adam": {"mu": tree, "nu": tree, "leaf_steps": vector}}`. A rule without moments or `prepare` has no entry.
    """

    rule: Any
    """A `Rule`. The other fields are computed from it at construction, because in `update` its arrays are tracers."""
    base_key: str
    """The state key without the suffix that `get_state_key` may add. It also names the rule in error messages."""
    traits: Trait
    has_prepare: bool

    metric_names = (LAST_LEARNING_RATE,)

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self.rule).__name__

    @property
    def arguments(self) -> dict[str, Any]:
        return get_fields(self.rule)

    @property
    def argument_annotations(self) -> Mapping[str, Any]:
        return self.rule.__hints__

    def get_state_key(self, ctx: Context) -> str:
        """Return a key such as `trace` or `trace_of_step`. Moments of gradients and of steps have different units."""
        if ctx.update_kind == "gradient" or self.traits & (Trait.HAS_LEARNING_RATE | Trait.AVERAGES):
            return self.base_key
        return f"{self.base_key}_of_{ctx.update_kind}"

    def resolve_rules(self, ctx: Context) -> list[tuple[Any, list[str]]]:
        """Group the paths that have the same arguments. Return each group with a copy of the rule for this step."""
        options: dict[str, list[Any]] = {}
        indices: dict[str, Mapping[str, int]] = {}  # `options[name][indices[name][path]]` is one leaf's argument.
        for name, value in self.arguments.items():
            if isinstance(value, Selector):
                selected_paths = match_mask(value, ctx.model)
                options[name] = [False, True]
                indices[name] = {path: path in selected_paths for path in ctx.paths}
            elif name == "learning_rate" or takes_schedules(self.argument_annotations[name]):
                options[name], indices[name] = ctx.resolve_hyperparameter(name, value)
            elif isinstance(value, per_leaf):
                options[name], indices[name] = resolve_per_leaf(value, ctx.model, ctx.paths)
        paths_by_indices = defaultdict(list)
        for path in ctx.paths:
            paths_by_indices[tuple(indices[name][path] for name in options)].append(path)
        return [
            (replace_fields(self.rule, **{name: options[name][indices[name][paths[0]]] for name in options}), paths)
            for paths in paths_by_indices.values()
        ]

    def get_moment_specs(self, ctx: Context) -> _MomentSpecs:
        return _collect_moment_specs(self.resolve_rules(ctx), ctx)

    def init_state(self, ctx: Context) -> State:
        moment_specs = self.get_moment_specs(ctx)
        if not self._has_state(moment_specs):
            return self._compute_metrics(ctx)
        entry: dict[str, Any] = {}
        for path, moments in moment_specs.items():
            for name, moment in moments.items():
                for suffix, (x, axes) in moment._create_arrays(name, path, ctx).items():
                    spec = entry.setdefault(name + suffix, PerParamSpec(ctx.model.tree, {}, {}, moment.optional))
                    spec.values[path] = x
                    spec.axes[path] = axes
        sorted_paths = sort_leaf_paths(ctx.paths)
        for name, initial_value in self.rule.tallies.items():
            entry[name] = PerLeafScalarSpec(sorted_paths, jnp.full(len(sorted_paths), initial_value, float))
        entry[LEAF_STEPS] = PerLeafScalarSpec(sorted_paths, jnp.zeros(len(sorted_paths), jnp.int32))
        return {self.get_state_key(ctx): entry} | self._compute_metrics(ctx)

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        rules = self.resolve_rules(ctx)
        moment_specs = _collect_moment_specs(rules, ctx)
        key = self.get_state_key(ctx)
        rule_state = _RuleState(self, state, key if self._has_state(moment_specs) else None, moment_specs, ctx)

        new_updates = {}
        token_chain = xla.TokenChain(ctx.step)
        for rule, paths in rules:
            if rule.passes_through:
                continue
            gradients = {path: updates[path] for path in paths if path in updates}
            for path, outputs in self._step_leaves(rule, gradients, rule_state, token_chain, ctx).items():
                new_updates[path] = outputs.update
                rule_state.write_moments(path, outputs.moments)

        metrics = self._compute_metrics(ctx)
        entries = {name: ctx.predicate.select_metric(x, get_entry(state, name)) for name, x in metrics.items()}
        return StageResult(updates | ctx.predicate.zero_inactive_leaves(new_updates), entries | rule_state.to_entries())

    def _step_leaves(
        self, rule: Any, gradients: Updates, rule_state: _RuleState, token_chain: xla.TokenChain, ctx: Context
    ) -> dict[str, LeafOutputs]:
        """Call `prepare` once and `step_leaf` for each gradient. `rule` is one result of `resolve_rules`."""
        leaf_factors: Mapping[str, Any] = {}
        if Trait.HAS_LEARNING_RATE in self.traits:
            rule = replace_fields(rule, learning_rate=ctx.learning_rate_scale.apply_global_factor(rule.learning_rate))
            leaf_factors = ctx.learning_rate_scale.leaf_factors
        scalars = rule_state.scalars
        if scalars is None:
            step_scalars = (increment_step(ctx.step), None)
        else:
            step_scalars = scalars.advance(rule.prepare, list(gradients), ctx.predicate)

        calls: _LeafCalls = {}
        for path, g in gradients.items():
            leaf = ctx.get_leaf(path)
            cache_key = TraceCacheKey(
                leaf=leaf.without_position,
                moment_specs=tuple(rule_state.moment_specs[path].items()),
                rereads=rule.rereads(leaf),
                is_gradient_in_memory=path in ctx.gradients and ctx.gradients[path][0] is g,
            )
            inputs = LeafInputs(
                gradient=g,
                moments=rule_state.encoded_moments[path],
                param=None if ctx.params is None else ctx.params[path],
                learning_rate_factor=leaf_factors.get(path),
                is_active=ctx.predicate.is_leaf_active.get(path),
                scalar_index=None if scalars is None else scalars.get_index(path),
            )
            calls[path] = (cache_key, inputs)

        # `jit` traces the rule once for each distinct `TraceCacheKey`, instead of once for each leaf.
        step = partial(step_leaf, rule, self.base_key, ctx, step_scalars)
        jitted_step = jax.jit(step, static_argnums=0, inline=scalars is None)
        return _run_leaf_calls(jitted_step, calls, rule._batches_leaves, token_chain, ctx)

    def _has_state(self, moment_specs: _MomentSpecs) -> bool:
        return any(moment_specs.values()) or (bool(moment_specs) and self.has_prepare)

    def _compute_metrics(self, ctx: Context) -> State:
        """Return the learning rate metric. For `per_leaf`, it is the default value, or the maximum without one."""
        if Trait.HAS_LEARNING_RATE not in self.traits:
            return {}
        values, _ = ctx.resolve_hyperparameter("learning_rate", self.rule.learning_rate)
        learning_rate = values[-1] if has_default(self.rule.learning_rate) else jnp.array([0, *values]).max()
        return {LAST_LEARNING_RATE: jnp.array(ctx.learning_rate_scale.apply_global_factor(learning_rate), jnp.float32)}

    def __repr__(self) -> str:
        return repr(self.rule)


def _collect_moment_specs(rules: list[tuple[Any, list[str]]], ctx: Context) -> _MomentSpecs:
    return {path: rule.moments(ctx.get_leaf(path)) for rule, paths in rules for path in paths}


def _run_leaf_calls(
    step: Callable[..., LeafOutputs], calls: _LeafCalls, should_batch: bool, token_chain: xla.TokenChain, ctx: Context
) -> dict[str, LeafOutputs]:
    def step_in_batch(cache_key: TraceCacheKey, *fields: Any) -> LeafOutputs:
        return step(cache_key, LeafInputs(*fields), xla.OrderingToken())

    outputs = xla.map_in_batches(step_in_batch, calls) if should_batch else {}
    for path, (cache_key, inputs) in calls.items():
        if path in outputs:
            continue
        token = token_chain.get_token(inputs.gradient)
        try:
            outputs[path] = step(cache_key, inputs, token)
        except LeafPathRequired:
            # The rule depends on the leaf's position, so this leaf needs a separate trace.
            outputs[path] = step(cache_key._replace(leaf=ctx.get_leaf(path)), inputs, token)
        token_chain.record_completion(outputs[path].next_token)
    return outputs


class _RuleState:
    """The state entry `state[key]` of a rule during one step, flattened by path. `key` is `None` if there is none."""

    def __init__(
        self, stage: RuleStage, state: State, key: str | None, moment_specs: _MomentSpecs, ctx: Context
    ) -> None:
        self.moment_specs = moment_specs
        self.scalars: PerLeafScalars | None = None
        self.encoded_moments: dict[str, dict[str, formats.EncodedMoment]] = {path: {} for path in moment_specs}
        self._key = key
        if key is None:
            return
        vectors = {name: get_entry(state, key, name) for name in (LEAF_STEPS, *stage.rule.tallies)}
        self._trees = {name: Tree(tree) for name, tree in state[key].items() if name not in vectors}
        self._arrays = {name: tree.non_null_leaves for name, tree in self._trees.items()}
        for path, moments in moment_specs.items():
            for name, moment in moments.items():
                self.encoded_moments[path][name] = self._read_moment(name, moment, ctx.get_leaf(path), stage.base_key)
        # If `params` is None, a leaf without a gradient occurs only in the state.
        paths = set(ctx.paths).union(*self._arrays.values())
        self.scalars = PerLeafScalars(vectors, paths, stage.base_key)

    def write_moments(self, path: str, moments: Mapping[str, jax.Array]) -> None:
        for name, x in moments.items():
            self._arrays[name][path] = x

    def to_entries(self) -> State:
        if self._key is None or self.scalars is None:
            return {}
        trees = {name: tree.unflatten(self._arrays[name]) for name, tree in self._trees.items()}
        return {self._key: self.scalars.vectors | trees}

    def _read_moment(self, name: str, moment: Moment, leaf: Leaf, transform_name: str) -> formats.EncodedMoment:
        """Return the arrays of one moment of `leaf` by suffix. Raise if they are missing or do not match `moment`."""
        encoded = {
            suffix: self._arrays[name + suffix][leaf.path]
            for suffix in formats.SUFFIXES
            if leaf.path in self._arrays.get(name + suffix, ())
        }
        main_array = encoded.get(formats.QUANTIZED_SUFFIX, encoded.get(""))
        if main_array is None or main_array.shape != moment._get_stored_shape(leaf.shape):
            contents = "no array" if main_array is None else f"shape {main_array.shape}"
            raise ValueError(
                f"The gradient of {leaf.path!r} has shape {leaf.shape}, but {transform_name}/{name} holds {contents} "
                "for it. Use the state that init created for these parameters, or convert it with jo.restore."
            )
        formats.check_format(encoded, f"{transform_name}/{name}/{leaf.path}")
        return encoded
