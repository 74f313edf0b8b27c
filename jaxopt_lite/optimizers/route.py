"""Apply one transformation to the selected leaves and another to the rest."""

from typing import Annotated

from jaxopt_lite.base.annotations import Convert
from jaxopt_lite.engine import Context, Stage, Transformation, as_stage, make_constructor
from jaxopt_lite.engine.stage import ChildStage
from jaxopt_lite.model.selectors import Mask, match_mask


class Route(Stage):
    """For use inside an optimizer: unlike `groups`, both branches share one step count and one learning rate."""

    selector: Mask
    selected: Annotated[Transformation, Convert(as_stage)]
    rest: Annotated[Transformation, Convert(as_stage)]
    rest_label: str

    name = "route"

    def bind_children(self, ctx: Context) -> list[ChildStage]:
        selected, rest = self.children
        selected_paths = match_mask(self.selector, ctx.model)
        return [
            ChildStage(selected, ctx.restrict_to_paths(selected_paths)),
            ChildStage(rest, ctx.restrict_to_paths(set(ctx.paths) - selected_paths)),
        ]


route = make_constructor(Route)
