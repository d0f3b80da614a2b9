"""What `explain` returns."""

import dataclasses
import functools
import re

import jax

from jaxops._src.core.notes import Row

# In compiled HLO: our sort, XLA's, and the kernels that sort the ids of a reduction themselves.
_SORTS = (
    r'custom_call_target="jaxops_rows_sort"',
    r" sort\(|RadixSort",
    r"operation = [^2].*target = \{addressing = 1|jaxops_rows_duplicates.*addressing = 1",
)
_HEADINGS = ("source", "library", "op", "shapes", "sites", "est. memory", "form", "reason")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table, without the columns that no row needs.

    Attributes:
        rows: Named tuples of strings: `source`, `op`, `shapes`, `form` and `reason`. A row also has
            the attributes `library`, the line of a library through which `source` led to it;
            `sites`, how many equal ones it stands for; and `memory`, an estimate of the bytes that
            each adds.
        platform: What the report is for, such as `"cuda"`.
    """

    rows: tuple[Row, ...]
    platform: str
    _program: jax.stages.Traced = dataclasses.field(compare=False)

    @functools.cached_property
    def sorts(self) -> int:
        """How many the program has on the default device. One in a loop's body counts once.

        To count them, it compiles the program.
        """
        text = self._program.lower().compile().as_text() or ""
        return sum(len(re.findall(pattern, text)) for pattern in _SORTS)

    def __repr__(self) -> str:
        table = [_HEADINGS, *map(_cells_of, self.rows)]
        columns = [
            column
            for column in zip(*table, strict=True)
            if column[0] in Row._fields or any(column[1:])
        ]
        widths = [max(map(len, column)) for column in columns]
        lines = ["  ".join(map(str.ljust, cells, widths)) for cells in zip(*columns, strict=True)]
        return "\n".join([*map(str.rstrip, lines), f"Platform: {self.platform}."])


def _cells_of(row: Row) -> tuple[str, ...]:
    sites = str(row.sites) if row.sites > 1 else ""
    memory = f"+{row.memory / 1e6:,.1f} MB" if row.memory >= 1e5 else ""
    return row.source, row.library, row.op, row.shapes, sites, memory, row.form, row.reason
