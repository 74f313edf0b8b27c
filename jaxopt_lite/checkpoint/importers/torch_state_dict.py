"""Read an optimizer's state from the forms in which torch programs save it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxopt_lite.base.tree import format_list


class TorchParam(NamedTuple):
    name: str | None
    state: Mapping[str, Any]
    group: Mapping[str, Any]
    group_index: int


def read_torch_params(checkpoint: Any) -> list[TorchParam]:
    """Return the parameters of the one optimizer in `checkpoint`, in the optimizer's order."""
    state_dicts = dict(_find_state_dicts(checkpoint, "state_dict"))
    if len(state_dicts) > 1:
        raise ValueError(f"state_dict contains {len(state_dicts)} optimizers. Pass one of {', '.join(state_dicts)}.")
    if not state_dicts:
        is_mapping = isinstance(checkpoint, Mapping)
        content = f"the keys {format_list(checkpoint)}" if is_mapping else f"the type {type(checkpoint).__name__}"
        raise TypeError(
            f"from_torch found no dict with 'state' and 'param_groups' in state_dict, which has {content}. "
            "Pass optimizer.state_dict(), or the result of torch.load for a checkpoint that contains it."
        )
    [state_dict] = state_dicts.values()
    # Some file formats turn integer keys into strings.
    states = {str(key): state for key, state in state_dict["state"].items()}
    torch_params = []
    for group_index, group in enumerate(state_dict["param_groups"]):
        # `torch.distributed.checkpoint` has names instead of indices.
        names = group.get("param_names") or [key if isinstance(key, str) else None for key in group["params"]]
        for key, name in zip(group["params"], names, strict=True):
            torch_params.append(TorchParam(name, states.get(str(key), {}), group, group_index))
    return torch_params


def _find_state_dicts(node: Any, expression: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each optimizer state dict in `node`, with the Python expression that selects it."""
    if isinstance(node, Mapping) and "state" in node and "param_groups" in node:
        yield expression, node
    elif isinstance(node, Mapping) and any(str(key).startswith("param_groups.") for key in node):
        yield expression, _unflatten_state_dict(node)
    elif isinstance(node, Mapping | list | tuple):
        children = node.items() if isinstance(node, Mapping) else enumerate(node)
        for key, child in children:
            yield from _find_state_dicts(child, f"{expression}[{key!r}]")


def _unflatten_state_dict(flattened: Mapping[str, Any]) -> dict[str, Any]:
    """`flatten_optimizer_state_dict=True` writes `state.<name>.<key>` and `param_groups.<name>.<key>`."""
    sections = defaultdict[str, dict[str, dict[str, Any]]](lambda: defaultdict(dict))
    for path, value in flattened.items():
        section, _, suffix = path.partition(".")
        name, _, key = suffix.rpartition(".")
        sections[section][name][key] = value
    groups = [group | {"params": [name], "param_names": [name]} for name, group in sections["param_groups"].items()]
    return {"state": sections["state"], "param_groups": groups}
