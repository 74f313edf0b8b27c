"""Write api.md from the docstrings, and plot schedules.png."""

import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jaxopt_lite as jo
from jaxopt_lite import schedules

SECTIONS = {
    "optimizers": "Optimizers",
    "engine.rule": "Writing rules",
    "engine": "Core",
    "transforms": "Transforms",
    "model": "Selecting leaves",
    "explain": "Selecting leaves",
    "wrappers": "Wrappers",
    "checkpoint": "State",
    "metrics": "State",
    "config": "State",
    "schedules": "Schedules",
}
"""Section titles by module prefix. The first matching prefix applies."""
TYPE_ALIASES = {
    "Hyper": "A number, a scalar array that may be traced, a schedule, or `per_leaf(...)`",
    "Schedule": "A traceable function from the step, counted from 0, to a value",
    "Mask": "A selector, a glob, a list of those, a tree of booleans or a function that gives one, or `None` for all",
    "OptState": "What `init` returns: nested dicts of arrays",
}
NAMES_WITHOUT_SIGNATURE = ("Rule", "Moments", "LeafStep", "Leaf", "Selector", "hidden_weights")
PLOTTED_SCHEDULES = [
    schedules.linear(1, 0.2, 80),
    schedules.polynomial(1, 0, total_steps=100, power=2),
    schedules.cosine(1, 80, end=0.1),
    schedules.warmup_cosine(1, warmup_steps=10, total_steps=100),
    schedules.warmup_stable_decay(1, warmup_steps=10, decay_steps=20, total_steps=100),
    schedules.cosine_restarts(1, 15, period_mult=2, peak_decay=0.8),
    schedules.one_cycle(1, 100),
    schedules.exponential(1, decay_rate=0.97),
    schedules.step_decay(1, 30, 0.5),
    schedules.piecewise({0: 1, 50: 0.3, 80: 0.1}),
    schedules.inverse_sqrt(1, 10),
    schedules.cyclic(0.1, 1, 15),
    schedules.warmup(schedules.step_decay(1, 40, 0.5), 15),
    schedules.cool_down(schedules.inverse_sqrt(1, 10), 70, 30),
    schedules.join([schedules.linear(0, 1, 20), schedules.cosine(1, 60)], [40]),
]


def render_entry(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if not parameter.name.startswith("_")
    ]
    untyped_signature = signature.replace(parameters=parameters, return_annotation=signature.empty)
    # Convert the doctest to a code block, and the `Args:` section to a list.
    text = re.sub(r"^(>>>.*)", r"```pycon\n\1\n```", inspect.getdoc(value) or "", flags=re.DOTALL | re.MULTILINE)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text.replace("Args:\n", ""), flags=re.MULTILINE)
    signature_line = "" if name in NAMES_WITHOUT_SIGNATURE else f"`{name}{untyped_signature}`\n\n"
    return f"### {name}\n\n{signature_line}{text}\n"


def get_section(value: Any) -> str:
    return next(title for prefix, title in SECTIONS.items() if value.__module__.startswith(f"jaxopt_lite.{prefix}"))


def render_api_reference() -> str:
    exports = {name: getattr(jo, name) for name in jo.__all__ if name != "schedules"}
    exports |= {f"schedules.{name}": getattr(schedules, name) for name in schedules.__all__}
    exports = {name: value for name, value in exports.items() if name.removeprefix("schedules.") not in TYPE_ALIASES}
    fragments = ["# API reference\n\n`make docs` writes this page from the docstrings.\n"]
    for title in dict.fromkeys(SECTIONS.values()):
        fragments.append(f"## {title}\n")
        fragments += [render_entry(name, value) for name, value in exports.items() if get_section(value) == title]
    fragments.append("## Types\n\nFor your own signatures.\n\n| Name | Is |\n|---|---|")
    return "\n".join([*fragments, *(f"| `{name}` | {text} |" for name, text in TYPE_ALIASES.items()), ""])


def plot_schedules(path: Path) -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    for axes, schedule in zip(figure.subplots(3, 5, sharex=True, sharey=True).flat, PLOTTED_SCHEDULES, strict=True):
        axes.plot(schedule(np.arange(120)))
        axes.set_title(type(schedule).__name__, fontsize=10)
    figure.supxlabel("step")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_api_reference(), encoding="utf-8")
    plot_schedules(Path(__file__).with_name("schedules.png"))
