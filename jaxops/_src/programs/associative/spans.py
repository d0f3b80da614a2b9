"""Which steps of a scan each position of an array composes."""

from collections.abc import Sequence
from typing import NamedTuple


class Spans(NamedTuple):
    """Position `i` along time composes the steps from `firsts[i]` to `lasts[i]`, both included."""

    firsts: range | None  # None if all start at step 0
    lasts: range

    def sliced(self, positions: slice) -> "Spans":
        firsts = None if self.firsts is None else self.firsts[positions]
        return Spans(None if firsts == range(1) else firsts, self.lasts[positions])

    def followed_by(self, late: "Spans") -> "Spans | None":
        """None unless each of `late` starts right after the one here ends."""
        following = range(self.lasts.start + 1, self.lasts.stop + 1, self.lasts.step)
        return Spans(self.firsts, late.lasts) if late.firsts == following else None


def single_steps(count: int) -> Spans:
    return Spans(range(count), range(count))


def prefixes(count: int) -> Spans:
    return Spans(None, range(count))


def merged(parts: Sequence[tuple[Spans, slice]]) -> Spans | None:
    """Of parts whose positions fill an array. None unless they are evenly spaced prefixes."""
    count = sum(len(spans.lasts) for spans, _ in parts)
    start = min(spans.lasts[0] for spans, _ in parts)
    end = max(spans.lasts[-1] for spans, _ in parts)
    step = max((end - start) // (count - 1), 1)
    whole = Spans(None, range(start, start + count * step, step))
    return whole if all(whole.sliced(positions) == spans for spans, positions in parts) else None
