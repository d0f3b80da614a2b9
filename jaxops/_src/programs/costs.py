"""Which sums the row engine does faster than XLA.

The estimates are in microseconds, and follow sums of 2^12 to 2^22 float32 rows of 1 to 1,024
elements on an H100. Ids are not known while tracing, so XLA is given the benefit of a skew.
"""

from jaxops._src.core.flat import Atom, Step
from jaxops._src.core.sharding import is_divided
from jaxops._src.programs.accesses import Access, Mode
from jaxops._src.programs.chains import Chain, heads_of
from jaxops._src.programs.sites import LeftAloneError, Settings

_CACHED_MB = 24
_MARGIN = 1.1
_UNFUSED = {"dot_general", "conv_general_dilated", "scan", "while", "cond", "sort", "ffi_call"}


def _has_fills(chain: Chain) -> bool:
    return chain.access.mode is Mode.FILL_OR_DROP and chain.gather.params["fill_value"] != 0


def is_worth_fusing(chain: Chain, scatter: Step) -> bool:
    source, (table, _) = chain.access, chain.gather.operands
    is_copied = source.table.is_transposed or table.aval.dtype != scatter.results[0].aval.dtype
    if is_copied and table.aval.size > scatter.operands[2].aval.size:
        return False
    # The fills are a second sum, with a column for each head.
    return not (_has_fills(chain) and heads_of(chain.weights, source) > 16)


def _is_in_memory(atom: Atom) -> bool:
    """Else XLA may compute it inside its scatter, where we need it written out."""
    if atom.step and atom.step.name in ("reshape", "squeeze"):
        return _is_in_memory(atom.step.operands[0])
    return atom.step is None or atom.step.name in _UNFUSED


def _times_on_gpu(step: Step, target: Access, chain: Chain | None) -> tuple[float, float]:
    """XLA's and ours."""
    table, values = (
        step.operands[0].aval,
        (step.results[0] if step.name == "gather" else step.operands[2]),
    )
    moved, written = (aval.size * table.dtype.itemsize / 1e6 for aval in (values.aval, table))
    entries = target.entries * target.values.size(target.values.examples)
    ours = min(12 + entries / 1500, 50) + 5e-5 * entries + 0.35 * written  # with the sort
    ours += 0.7 * written * target.table.is_transposed
    xla = 0.5 * written + moved * (0.8 if written > _CACHED_MB else 0.35 if chain else 0.55)
    if chain is None:
        is_ready = (
            step.name != "gather" and _is_in_memory(values) and not target.values.is_transposed
        )
        return xla, ours + moved * (0.35 if is_ready else 0.8)
    source = chain.gather.operands[0].aval
    read = source.size * table.dtype.itemsize / 1e6
    is_copied = chain.access.table.is_transposed or source.dtype != table.dtype
    ours += moved * (0.27 if read > _CACHED_MB else 0.12) + 0.7 * read * is_copied
    # Weights and fills are read at random, a sector at a time.
    sectors = max(heads_of(chain.weights, target) / 8, 1) * bool(chain.weights or chain.masks)
    return xla, ours + entries * (2.5e-5 * sectors + 3e-5 * _has_fills(chain)) + 8 * _has_fills(
        chain
    )


def _is_faster_on_cpu(target: Access, chain: Chain | None) -> bool:
    """On two cores of an AMD EPYC. Most of the gain is the array of rows that XLA builds."""
    width, size = target.table.size(target.table.width), target.values.size(target.values.order)
    least = {32: 2**22, 64: 2**20} if chain else {128: 2**23, 256: 2**20}
    return not target.table.is_transposed and any(
        width >= w and size >= n for w, n in least.items()
    )


def why_taken(step: Step, target: Access, chain: Chain | None, settings: Settings) -> str:
    """Of a scatter-add, or of a gather's gradient."""
    if step.operands[0].aval.dtype.itemsize == 2:
        return "XLA would round each partial sum to half precision"
    if settings.reproducible:
        return "reproducible is set"
    if is_divided(atom.aval for atom in step.operands):
        raise LeftAloneError("on a mesh, its cost is known only inside shard_map")
    if settings.platform == "cpu":
        if not _is_faster_on_cpu(target, chain):
            raise LeftAloneError("on a CPU, XLA is as fast for so few or such short rows")
        return "it is faster for so many long rows"
    if step.params["indices_are_sorted"]:
        raise LeftAloneError("XLA is as fast for sorted ids")
    xla, ours = _times_on_gpu(step, target, chain)
    estimate = f"about {ours:.0f} us with its sort, and {max(xla, 3):.0f} in XLA"
    if xla < _MARGIN * ours:
        raise LeftAloneError(f"the sum would take {estimate}")
    return estimate
