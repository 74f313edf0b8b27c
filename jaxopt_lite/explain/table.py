"""Format the result of `explain` as text or HTML."""

import dataclasses
import html
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_HEADER = ("path", "shape", "role", "optimizer", "decay", "lr factor", "state")
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")


class Row(NamedTuple):
    path: str
    shape: tuple[int, ...]
    role: str
    optimizer: str
    decay: Any = 0
    lr_factor: tuple[float, ...] = (0,)
    """One factor, or one for each layer of a stack."""
    state_bytes: int = 0
    guessed_axes: bool = False
    guessed_optimizer: bool = False
    """Whether Muon routes this weight to AdamW because its name or shape suggests a head or a depthwise filter."""
    is_decay_scheduled: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table in a terminal or a notebook. The table merges similar leaves; `rows` has one entry for each."""

    rows: tuple[Row, ...]
    state_bytes: int

    def __repr__(self) -> str:
        table = [_HEADER, *self._format_body()]
        column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, column_widths, strict=True)).rstrip() for cells in table]
        return "\n".join(lines + self._format_footer())

    def _repr_html_(self) -> str:
        header = _format_html_row("th", _HEADER)
        body = "".join(_format_html_row("td", cells) for cells in self._format_body())
        footer = "".join(f"<p>{html.escape(line)}</p>" for line in self._format_footer())
        return f"<table>{header}{body}</table>{footer}"

    def _format_body(self) -> list[tuple[str, ...]]:
        """Return the cells of each line. Rows that differ only in layer indices, factor and bytes share a line."""
        rows_by_key = defaultdict(list)
        for row in self.rows:
            path_pattern = re.sub(r"\d+", "#", row.path)
            decay = _format_decay(row)
            key = path_pattern, row.shape, row.role, row.optimizer, decay, row.guessed_axes, row.guessed_optimizer
            rows_by_key[key].append(row)
        return [_format_cells(rows) for rows in rows_by_key.values()]

    def _format_footer(self) -> list[str]:
        footnotes = []
        if any(row.guessed_axes for row in self.rows):
            footnotes.append("? The input and output axes are unknown. Specify them with jo.read_model or jo.annotate.")
        if any(row.guessed_optimizer for row in self.rows):
            footnotes.append("? Inferred from name and shape to be a head or a depthwise filter. Use jo.read_model.")
        return [*footnotes, self._format_totals()]

    def _format_totals(self) -> str:
        def count_params(predicate: Callable[[Row], bool]) -> int:
            return sum(math.prod(row.shape) for row in self.rows if predicate(row))

        param_count = count_params(lambda row: True)
        trained_count = count_params(lambda row: row.optimizer not in ("frozen", "not trained"))
        unknown_decay_count = count_params(lambda row: row.decay == "unknown")
        decayed_count = count_params(lambda row: row.decay not in (0, "unknown"))
        totals = [f"{len(self.rows):,} leaves", f"{param_count:,} parameters", f"{trained_count:,} trained"]
        if unknown_decay_count:
            totals.append(f"decay unknown for {unknown_decay_count:,}")
        if decayed_count or not unknown_decay_count:
            totals.append(f"{decayed_count:,} decayed")
        return f"total: {', '.join(totals)}, {_format_bytes(self.state_bytes)} of state"


def _format_html_row(tag: str, cells: Sequence[str]) -> str:
    html_cells = "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{html_cells}</tr>"


def _format_cells(rows: list[Row]) -> tuple[str, ...]:
    """Return the cells of the line that merges `rows`."""
    first_row = rows[0]
    factors = [factor for row in rows for factor in row.lr_factor]
    return (
        _format_paths([row.path for row in rows]),
        f"{first_row.shape} ?" if first_row.guessed_axes else str(first_row.shape),
        first_row.role,
        f"{first_row.optimizer} ?" if first_row.guessed_optimizer else first_row.optimizer,
        _format_decay(first_row),
        "..".join(dict.fromkeys(f"{factor:.3g}" for factor in (min(factors), max(factors)))),
        _format_bytes(sum(row.state_bytes for row in rows)),
    )


def _format_decay(row: Row) -> str:
    if isinstance(row.decay, str):
        return row.decay
    return f"≤{row.decay:g}" if row.is_decay_scheduled else f"{row.decay:g}"


def _format_paths(paths: list[str]) -> str:
    """Merge `paths` that differ only in their indices, as in `layers/{0..3}/kernel ×4`."""
    merged_path = ""
    for substrings in zip(*(re.split(r"(\d+)", path) for path in paths), strict=True):
        distinct = set(substrings)
        merged_path += substrings[0] if len(distinct) == 1 else _format_indices(sorted(map(int, distinct)))
    return f"{merged_path} ×{len(paths)}" if len(paths) > 1 else merged_path


def _format_indices(indices: list[int]) -> str:
    is_contiguous = indices[-1] - indices[0] + 1 == len(indices)
    contents = f"{indices[0]}..{indices[-1]}" if is_contiguous else ",".join(map(str, indices))
    return "{" + contents + "}"


def _format_bytes(byte_count: int) -> str:
    exponent = min(len(_BYTE_UNITS) - 1, (len(str(byte_count)) - 1) // 3)
    return f"{byte_count / 1000**exponent:.3g} {_BYTE_UNITS[exponent]}"
