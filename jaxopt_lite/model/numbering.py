"""Check that automatically numbered modules can run in the order of their numbers.

Linen and Haiku number modules as they are constructed. In `Dense(8)(relu(Dense(32)(x)))`, `Dense_0` runs last.
"""

import re

from jaxopt_lite.model.module_summary import ModuleSummary
from jaxopt_lite.model.modules import Module

_AUTOMATIC_NAME = re.compile(r"[A-Z]\w*_\d+|linear(_[1-9]\d*)?|conv\d_d(_\d+)?")


def is_numbering_contradicted(siblings: list[ModuleSummary], root: Module) -> bool:
    """Return whether widths show that one of the numbered `siblings` precedes another with a lower number."""
    if not _has_automatic_names(siblings):
        return False
    ancestors: dict[ModuleSummary, set[ModuleSummary]] = {}
    for sibling in siblings:
        predecessors = {other for other in ancestors if other.can_precede(sibling)}
        ancestors[sibling] = predecessors.union(*(ancestors[other] for other in predecessors))
    external_widths = _get_external_widths(siblings, root)
    for index, later in enumerate(siblings):
        is_sink = not any(map(later.can_precede, siblings[index + 1 :]))
        for earlier in siblings[:index]:
            has_source = ancestors[earlier] or earlier.input_widths & external_widths
            if later.can_precede(earlier) and earlier not in ancestors[later] and (is_sink or not has_source):
                return True
    return False


def is_ambiguous_cycle(siblings: list[ModuleSummary], root: Module) -> bool:
    """Return whether numbered layers end at their input width, so that any of them could be the first.

    The numbers are trusted if another module produces that width, if all widths are equal, or if three or more
    layers have symmetric widths as in an autoencoder.
    """
    if not _has_automatic_names(siblings) or not all(layer.is_layer and layer.input_widths for layer in siblings):
        return False
    inputs = [layer.input_widths for layer in siblings]
    outputs = [layer.output_widths for layer in siblings]
    if inputs[1:] + inputs[:1] != outputs or len(set(inputs)) == 1:
        return False
    is_symmetric = inputs == outputs[::-1] and inputs[0] not in inputs[1:] and len(siblings) > 2
    return not is_symmetric and not inputs[0] & _get_external_widths(siblings, root)


def _has_automatic_names(siblings: list[ModuleSummary]) -> bool:
    return len(siblings) > 1 and all(_AUTOMATIC_NAME.fullmatch(sibling.module.name) for sibling in siblings)


def _get_external_widths(siblings: list[ModuleSummary], root: Module) -> set[int]:
    """Return the output widths of the matrices of `root` that are outside `siblings`."""
    paths = {matrix.path for sibling in siblings for matrix in sibling.module.matrices}
    return {root.get_widths(matrix).output for matrix in root.matrices if matrix.path not in paths}
