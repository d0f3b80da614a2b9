"""Gives each part of a loop its runner, and decides whether the split gains."""

from collections.abc import Sequence

from jaxops._src.core.graph import Equation, Value
from jaxops._src.programs.loops import hoisting, kernel_choice
from jaxops._src.programs.loops.affine import check_affine
from jaxops._src.programs.loops.engines import engine_for
from jaxops._src.programs.loops.joined_products import with_products_apart
from jaxops._src.programs.loops.loop import Loop
from jaxops._src.programs.loops.recurrence import read_recurrence
from jaxops._src.programs.loops.runners.buffer import BufferRunner, read_row_write
from jaxops._src.programs.loops.runners.cell import CellRunner
from jaxops._src.programs.loops.runners.delay import DelayRunner
from jaxops._src.programs.loops.runners.linear import LinearScanRunner, linear_runner
from jaxops._src.programs.loops.runners.plain import PlainRunner
from jaxops._src.programs.loops.runners.runner import Runner, Speed
from jaxops._src.programs.loops.schedule import Schedule
from jaxops._src.programs.loops.splitting import Part, large_products, split
from jaxops._src.programs.rule import LeftAloneError, Settings


def check_may_gain(loop: Loop) -> None:
    """What is quick to see, so that most other scans are left before their rules are traced."""
    parts = [part for part in split(loop) if part.equations]
    if not parts:
        raise _nothing_recurs(loop)
    if not any(part.has_product for part in parts) and not large_products(loop):
        for part in parts:
            if part.carries_floats and not read_row_write(part):
                check_affine(part)


def schedule_for(loop: Loop, settings: Settings) -> Schedule:
    """Raises `LeftAloneError` unless a part has a kernel, and the rest would not undo its gain."""
    runners = _runners(with_products_apart(loop, frozenset(loop.carries)), settings)
    cells = [runner for runner in runners if isinstance(runner, CellRunner)]
    if cells and any(runner.part.has_product for runner in _plain(runners)):
        # Outside a kernel, the terms of a product that was taken apart would each be rounded.
        in_cells = frozenset(carry for cell in cells for carry in cell.part.carries)
        runners = _runners(with_products_apart(loop, in_cells), settings)
        cells = [runner for runner in runners if isinstance(runner, CellRunner)]

    engines: list[Speed] = [cell.engine for cell in cells]
    schedule = Schedule(runners[0].part.loop, runners, engines or _other_kernels(runners, settings))
    # Work that needs a loop of its own undoes the gain of a linear scan, but not that of a cell.
    for work in [] if cells else schedule.work:
        if work.obstacle:
            raise _cannot_hoist(work.obstacle)
    in_kernels = {equation for cell in cells for equation in cell.behind_first_message}
    hoisting.check_checkpointed_rules(schedule.loop, in_kernels)
    return schedule


def _cannot_hoist(equation: Equation) -> LeftAloneError:
    return LeftAloneError(f"its {equation.name} cannot run for all steps at once", equation)


def _nothing_recurs(loop: Loop) -> LeftAloneError:
    for equation in loop.step.equations:
        is_constant = loop.per_step.isdisjoint(equation.results)
        if not is_constant and not hoisting.can_hoist(equation, with_rule=False):
            return _cannot_hoist(equation)
    return LeftAloneError("it only maps or adds up its inputs; with memory to spare, use vmap")


def _plain(runners: Sequence[Runner]) -> list[PlainRunner]:
    return [runner for runner in runners if isinstance(runner, PlainRunner)]


def _other_kernels(runners: Sequence[Runner], settings: Settings) -> list[Speed]:
    """They gain only where no loop of XLA's over floats remains: it would take as many launches."""
    scans: list[Speed] = [runner for runner in runners if isinstance(runner, LinearScanRunner)]
    plain = _plain(runners)
    in_the_way = [runner for runner in plain if runner.part.carries_floats]
    if scans and settings.platform == "cpu":
        # A step costs XLA no launch there. Without a gradient the kernel measured 0.2 to 1.8 times.
        raise LeftAloneError("on a CPU, XLA's own loop is as fast as linear_scan")
    if scans and not in_the_way:
        return scans
    if not plain:
        raise _nothing_recurs(runners[0].part.loop)
    # Without such a product, the whole loop is better off in one loop kernel.
    is_worth_it = in_the_way and large_products(runners[0].part.loop)
    if is_worth_it and all(kernel_choice.takes_part(runner, settings) for runner in in_the_way):
        return [*scans, kernel_choice.AlwaysGains()]
    raise max(in_the_way or plain, key=lambda runner: len(runner.part.equations)).refusal


def _runners(loop: Loop, settings: Settings) -> list[Runner]:
    runners = list[Runner]()
    for part in split(loop):
        runner = _runner(part, _emitted_by(runners), settings)
        while runners and (both := _joined(runners[-1], runner, runners[:-1], settings)):
            runners.pop()
            runner = both
        runners.append(runner)
    return runners


def _emitted_by(runners: Sequence[Runner]) -> frozenset[Value]:
    return frozenset(value for runner in runners for value in runner.part.emitted)


def _runner(part: Part, opaque: frozenset[Value], settings: Settings) -> Runner:
    if not part.equations and len(part.carries) == 1:
        return DelayRunner(part)
    if write := read_row_write(part):
        return BufferRunner(part, write)
    try:
        if not part.has_product:
            return linear_runner(part, opaque, settings)
        recurrence = read_recurrence(part, opaque)
        return CellRunner(recurrence, engine_for(recurrence, settings))
    except LeftAloneError as refusal:
        return PlainRunner(part, refusal)


def _joined(
    first: Runner, second: Runner, earlier: Sequence[Runner], settings: Settings
) -> Runner | None:
    """One runner for two neighbours, where that saves a loop."""
    both = first.part.joined(second.part)
    if isinstance(first, PlainRunner) and isinstance(second, PlainRunner):
        if not large_products(both.loop).isdisjoint(both.equations):
            return None
        larger = max(first, second, key=lambda plain: len(plain.part.equations))
        return PlainRunner(both, larger.refusal)

    # A cell can often take in an elementwise part, such as a running maximum of its state.
    cell, other = (first, second) if isinstance(first, CellRunner) else (second, first)
    if not isinstance(cell, CellRunner) or not isinstance(other, PlainRunner):
        return None
    if other.part.has_product or not other.part.carries_floats:
        return None
    runner = _runner(both, _emitted_by(earlier), settings)
    if not isinstance(runner, CellRunner):
        return None
    return runner if runner.recurrence.cell.gates == cell.recurrence.cell.gates else None
