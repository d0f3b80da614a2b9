"""Which sums the row engine does faster than XLA."""

from jaxops._src.core.jaxprs import Step
from jaxops._src.core.sharding import is_divided as _is_divided
from jaxops._src.programs.accesses import Access, Mode
from jaxops._src.programs.chains import Chain, heads_of
from jaxops._src.programs.sites import LeftAloneError, Settings


def is_divided(step: Step) -> bool:
    return _is_divided([atom.aval for atom in step.operands])


def is_worth_fusing(chain: Chain, scatter: Step) -> bool:
    source, (table, _) = chain.access, chain.gather.operands
    is_copied = source.table.is_transposed or table.aval.dtype != scatter.results[0].aval.dtype
    if is_copied and table.aval.size > scatter.operands[2].aval.size:
        return False
    # The fills are a second sum, with a column for each head.
    has_fills = source.mode is Mode.FILL_OR_DROP and chain.gather.params["fill_value"] != 0
    return not (has_fills and heads_of(chain.weights, source) > 16)


def why_taken(step: Step, target: Access, chain: Chain | None, settings: Settings) -> str:
    if step.operands[0].aval.dtype.itemsize == 2:
        return "XLA would round each partial sum to half precision"
    if settings.reproducible:
        return "reproducible is set"
    if chain and step.operands[2].aval.size >= 2**24:
        return "provisional"
    raise LeftAloneError("slower")
