"""A cell's two passes as C++, in the form that src/recurrence/cuda/user_pass.cuh takes."""

from collections.abc import Iterable, Sequence

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression
from jaxops._src.codegen.source import function_source, struct_source
from jaxops._src.primitives.cells import derivative
from jaxops._src.primitives.cells.cell import Cell, Stream, pieces_of
from jaxops._src.primitives.cells.derivative import Backward, Forward

FORMAT = 1  # SourceFormat::kStreams in src/recurrence/contract.h
_ELEMENTS = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}

Expressions = Sequence[Expression]


def _streams_type(streams: Iterable[Stream]) -> str:
    layouts = [
        f"BySequence<{_ELEMENTS[dtype.name]}>"
        if is_by_sequence
        else f"ByUnit<{_ELEMENTS[dtype.name]}, {len(pieces)}>"
        for dtype, pieces, is_by_sequence in streams
    ]
    return f"Streams<{', '.join(layouts)}>"


def _kept(results: Expressions, read: Expressions, awaited: Expressions) -> list[Expression]:
    """The last values that follow from `read` alone. A kernel computes them while it waits."""
    ordered = ex.in_order(results, {*read, *awaited})
    # Only a step can exchange sums, and what is kept is held as floats.
    in_step = [
        value for value in ordered if value.operation == "row_sum" or value.dtype.kind in "iu"
    ]
    early = ex.depending_on(read, ordered) - ex.depending_on([*awaited, *in_step], ordered)
    used = [operand for value in ordered if value not in early for operand in value.operands]
    return [value for value in dict.fromkeys([*used, *results]) if value in early]


def _pass_source(
    cell: Cell,
    forward: Forward,
    *,
    is_backward: bool,
    reads: Sequence[Stream],
    writes: Sequence[Stream],
    carried: Expressions,
    product: Expressions,
    message: Expressions,
    following: Expressions,
) -> str:
    residuals = *forward.slopes, *forward.links
    read = [*pieces_of(reads), *(residuals if is_backward else ())]
    written = [*pieces_of(writes), *(() if is_backward else residuals)]
    kept = _kept([*message, *following, *written], read, [*carried, *product])
    constants = {
        "IsBackward": is_backward,
        "Gates": cell.gates,
        "Parameters": len(cell.parameters),
        "HasSums": derivative.has_sums(cell),
        "Carried": len(carried),
        "States": len(cell.states),
        "Slopes": len(forward.slopes),
        "Links": len(forward.links),
        "Kept": len(kept),
    }
    return struct_source(
        "UserCell",
        constants,
        [f"using Reads = {_streams_type(reads)};", f"using Writes = {_streams_type(writes)};"],
        function_source("Prepare", {"parameter": cell.parameters, "read": read}, {"kept": kept}),
        function_source(
            "Step",
            {"parameter": cell.parameters, "kept": kept, "carried": carried, "product": product},
            {"next": following, "message": message, "written": written},
        ),
    )


def forward_source(cell: Cell, forward: Forward) -> str:
    return _pass_source(
        cell,
        forward,
        is_backward=False,
        reads=cell.inputs,
        writes=forward.streams[1:],
        carried=cell.states,
        product=cell.products,
        message=forward.next[:1],
        following=forward.next,
    )


def backward_source(cell: Cell, forward: Forward, backward: Backward) -> str:
    """It carries the states' cotangents, and then the totals of the parameters' gradients."""
    received = ex.symbol("received", cell.real)
    totals = ex.symbols("total", len(backward.d_parameters), cell.real)
    # The first state is also the message, so its cotangent has a part that passed the weights.
    whole = {backward.d_next[0]: ex.add(backward.d_next[0], received)}
    gradients = [*backward.d_states, *map(ex.add, totals, backward.d_parameters)]
    writes = [
        Stream(cell.real if is_by_sequence else dtype, ex.substitute(pieces, whole))
        for dtype, pieces, is_by_sequence in backward.d_inputs
    ]
    return _pass_source(
        cell,
        forward,
        is_backward=True,
        reads=[*backward.d_streams, *(stream for stream in cell.inputs if stream.is_by_sequence)],
        writes=writes,
        carried=[*backward.d_next, *totals],
        product=[received],
        message=ex.substitute(backward.d_products, whole),
        following=ex.substitute(gradients, whole),
    )
