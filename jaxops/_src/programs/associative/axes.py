"""Labels for axes, which show that no channel of a scan is mixed with another.

An axis that is not time has the label of the element's axis that it came from. Axes that meet in
elementwise work are one channel. So `b.T + b` gives a result with one channel on two axes.
"""

from collections.abc import Sequence

from jaxops._src.core.graph import Equation
from jaxops._src.programs.rule import LeftAloneError

TIME = 0
# None is an axis along which nothing varies. That includes time, where it has one position.
Labels = tuple[int | None, ...]

MIXES_CHANNELS = "its operator mixes channels or steps"
LAYOUTS = frozenset({"transpose", "broadcast_in_dim", "reshape", "squeeze"})


class Channels:
    """The labels, and which of them are one channel."""

    def __init__(self) -> None:
        self._channels = [TIME]  # for each label

    def new_labels(self, shape: Sequence[int], time_axis: int) -> Labels:
        labels = list[int | None]()
        for axis, size in enumerate(shape):
            label = len(self._channels)
            self._channels.append(label)
            labels.append(TIME if axis == time_axis else None if size == 1 else label)
        return tuple(labels)

    def of(self, labels: Labels) -> Labels:
        return tuple(None if label is None else self._channels[label] for label in labels)

    def meet(self, ours: Labels, theirs: Labels) -> Labels:
        """Those of an elementwise result. A scalar has no labels."""
        if ours == theirs or not (ours and theirs):
            return ours or theirs
        return tuple(map(self._meet, ours, theirs))

    def _meet(self, ours: int | None, theirs: int | None) -> int | None:
        if ours is None or theirs is None:
            return theirs if ours is None else ours
        kept, dropped = self._channels[ours], self._channels[theirs]
        if kept != dropped:
            if TIME in (kept, dropped):
                raise LeftAloneError(MIXES_CHANNELS)
            self._channels = [kept if other == dropped else other for other in self._channels]
        return ours


def places_in_result(layout: Equation) -> dict[int, int] | None:
    """Where one of the LAYOUTS puts its operand's axes that are longer than 1.

    None for a reshape that splits, merges or reorders those.
    """
    before = [axis for axis, size in enumerate(layout.operands[0].aval.shape) if size != 1]
    if layout.name == "transpose":
        order = list(layout.params["permutation"])
        return {axis: order.index(axis) for axis in before}
    if layout.name == "broadcast_in_dim":
        return {axis: int(layout.params["broadcast_dimensions"][axis]) for axis in before}
    old_shape, new_shape = layout.operands[0].aval.shape, layout.results[0].aval.shape
    after = [axis for axis, size in enumerate(new_shape) if size != 1]
    keeps_sizes = [old_shape[axis] for axis in before] == [new_shape[axis] for axis in after]
    if not keeps_sizes or (layout.name == "reshape" and layout.params["dimensions"] is not None):
        return None
    return dict(zip(before, after, strict=True))
