"""The row engine: `out[target[e]] += weight[e] * x[source[e]]`, and what keeps it closed."""

from jaxops._src.primitives.rows.duplicates import count_duplicates, is_last_duplicate
from jaxops._src.primitives.rows.entries import BY_POSITION, Addressing, Entries, Route, Side
from jaxops._src.primitives.rows.extremum import extremum_rows
from jaxops._src.primitives.rows.grouping import group_ids
from jaxops._src.primitives.rows.map_and_dot import add_rows, dot_rows, overwrite_rows, sum_rows

__all__ = [
    "BY_POSITION",
    "Addressing",
    "Entries",
    "Route",
    "Side",
    "add_rows",
    "count_duplicates",
    "dot_rows",
    "extremum_rows",
    "group_ids",
    "is_last_duplicate",
    "overwrite_rows",
    "sum_rows",
]
