"""Optimizers that touch only the rows that were looked up."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core import validate
from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, spec_of
from jaxops._src.core.validate import Input
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.ops.lookups import as_table
from jaxops._src.primitives.rows.optimizer import Arrays, Rule, Settings, step_rows
from jaxops._src.sparse.gradient import RowGradient, as_term, check_table

LearningRate = ArrayLike | Callable[[Any], ArrayLike]


class OptimizerState(NamedTuple):
    """The step count, and averages in float32 or wider. Those that an optimizer lacks are None."""

    steps: Array  # so far
    means: Array | None = None  # [rows, width]
    squares: Array | None = None  # [rows, width], or [rows] for `rowwise_adagrad`


jax.export.register_namedtuple_serialization(
    OptimizerState, serialized_name="jaxops.sparse.OptimizerState"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """What `sgd`, `adagrad`, `rowwise_adagrad` and `adam` return. That of `combine` takes a pytree
    of parameters in place of the table."""

    _rule: Rule
    _caller: Caller
    _learning_rate: LearningRate
    _settings: Settings = Settings()  # noqa: RUF009  (it is immutable)
    _initial_square: Any = 0
    _nesterov: bool = False
    _state_dtype: np.dtype | None = None

    def _state_shapes(self, table: Any) -> list[tuple[int, ...] | None]:
        squares = {Rule.SGD: None, Rule.ROWWISE_ADAGRAD: table.shape[:1]}
        return [
            table.shape if self._rule is Rule.ADAM else None,
            squares.get(self._rule, table.shape),
        ]

    def init(self, table: Input) -> OptimizerState:
        """The state before the first step."""
        table = as_table(op := self._caller.op, table)
        check_table(op, table)
        wide, (means, squares) = accumulation_dtype(table.dtype), self._state_shapes(table)
        if self._state_dtype is not None and self._state_dtype != wide:
            raise ValueError(
                f"{op}: mu_dtype must be None or {wide} for a table of {table.dtype}, "
                f"got {self._state_dtype}"
            )

        def filled(shape: tuple[int, ...] | None, value: Any) -> Array | None:
            if shape is None:
                return None
            # These are placed and sharded as the table is.
            return jnp.full_like(table if shape == table.shape else table.sum(axis=1), value, wide)

        count = jnp.zeros((), np.int32)
        return OptimizerState(count, filled(means, 0), filled(squares, self._initial_square))

    def step(
        self, table: Input, state: OptimizerState, gradient: RowGradient
    ) -> tuple[Array, OptimizerState]:
        """The next table and state. Under a `jit` that donates both, they are updated in place."""
        table = as_table(op := self._caller.op, table)
        check_table(op, table)
        self._check_state(table, state)
        if not isinstance(gradient, RowGradient):
            raise TypeError(
                f"{op}: gradient must be a RowGradient, as from sparse.embedding_bag_grad, got "
                f"{type(gradient).__name__}. A dense gradient is for Optax."
            )
        if (gradient.shape[-2:], gradient.dtype) != (table.shape, table.dtype):
            raise ValueError(
                f"{op}: gradient must be of a table of shape {table.shape} and dtype "
                f"{table.dtype}, got {gradient}"
            )
        rate = self._learning_rate
        rate = _scalar(op, "learning_rate", rate(state.steps)) if callable(rate) else rate
        options = {"rule": self._rule, "nesterov": self._nesterov, "caller": self._caller}
        return _step(table, state, gradient, self._settings._replace(gradient_rate=rate), **options)

    def _check_state(self, table: Array, state: Any) -> None:
        op, wide = self._caller.op, accumulation_dtype(table.dtype)
        if not isinstance(state, OptimizerState):
            raise TypeError(f"{op}: state must be from init, got {type(state).__name__}")
        actual = [None if array is None else (array.shape, array.dtype) for array in state[1:]]
        expected = [shape and (shape, wide) for shape in self._state_shapes(table)]
        if actual != expected:
            raise ValueError(
                f"{op}: state must be from this optimizer's init for this table: its means and "
                f"squares must be {expected}, got {actual}"
            )


def _bias_corrected(settings: Settings, count: Array, nesterov: bool) -> Settings:
    """As in `torch.optim.SparseAdam`, whose `eps` is added before the correction."""

    def correction(share: Array, steps: Array) -> Array:
        return -jnp.expm1(steps * jnp.log1p(-share))  # 1 - b^steps

    steps, share = count.astype(settings.gradient_rate.dtype), settings.mean_share
    of_squares = correction(settings.square_share, steps)
    rate = settings.gradient_rate * jnp.sqrt(of_squares)
    plain = rate / correction(share, steps)
    return settings._replace(
        gradient_rate=plain * share if nesterov else 0,
        mean_rate=rate * (1 - share) / correction(share, steps + 1) if nesterov else plain,
        eps_root=settings.eps_root * of_squares,
    )


def _layout(table: Array, state: OptimizerState, *_: Any, **__: Any) -> Layout:
    rows, width = axes_of(table)
    specs = jax.tree.map(lambda array: spec_of(*axes_of(array)), (table, state))
    return specs, {"rows": rows, "width": width}


@jitted(_layout)
def _step(
    table: Array,
    state: OptimizerState,
    gradient: RowGradient,
    settings: Settings,
    *,
    rule: Rule,
    nesterov: bool,
    caller: Caller,
) -> tuple[Array, OptimizerState]:
    count = jnp.minimum(state.steps, INT32_MAX - 1) + 1
    settings = jax.tree.map(lambda one: jnp.asarray(one, accumulation_dtype(table.dtype)), settings)
    if settings.decay is not None:
        settings = settings._replace(decay=settings.decay * settings.gradient_rate)
    if rule is Rule.ADAM:
        settings = _bias_corrected(settings, count, nesterov)
    arrays = Arrays(table, state.means, state.squares)
    term = as_term(caller.op, gradient)
    table, means, squares = step_rows(rule, term, settings, arrays, count, caller)
    return table, OptimizerState(count, means, squares)


def _scalar(op: str, name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """A finite number in [low, high), or a traced one."""
    if isinstance(value, jax.core.Tracer):
        validate.check_shape(op, name, value, (), "a scalar")  # type: ignore[arg-type]
        return value
    if not math.isfinite(number := validate.static_float(op, name, value)):
        raise ValueError(f"{op}: {name} must be finite, got {number}")
    if not low <= number < high:
        raise ValueError(f"{op}: {name} must be in [{low}, {high}), got {number}")
    return number


def _optimizer(
    rule: Rule,
    learning_rate: LearningRate,
    weight_decay: ArrayLike,
    implementation: Implementation,
    **fields: Any,
) -> Optimizer:
    caller = validate.make_caller(op := rule.name.lower(), implementation)
    rate = learning_rate if callable(learning_rate) else _scalar(op, "learning_rate", learning_rate)
    decay = _scalar(op, "weight_decay", weight_decay, 0)
    if not isinstance(decay, float) or decay != 0:
        fields["_settings"] = fields.get("_settings", Settings())._replace(decay=decay)
    return Optimizer(rule, caller, rate, **fields)


def sgd(
    learning_rate: LearningRate,
    *,
    weight_decay: ArrayLike = 0.0,
    implementation: Implementation = None,
) -> Optimizer:
    """Plain gradient descent.

    Args:
        learning_rate: A number, or a schedule of the step count.
        weight_decay: As in `optax.adamw`, a step also takes `learning_rate * weight_decay` times a
            row off that row, but only where it has looked the row up.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.
    """
    return _optimizer(Rule.SGD, learning_rate, weight_decay, implementation)


def _adagrad_fields(op: str, initial: ArrayLike, eps: ArrayLike) -> dict[str, Any]:
    return {
        "_initial_square": _scalar(op, "initial_accumulator_value", initial, 0),
        "_settings": Settings(eps_root=_scalar(op, "eps", eps, 0)),
    }


def adagrad(
    learning_rate: LearningRate,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    weight_decay: ArrayLike = 0.0,
    implementation: Implementation = None,
) -> Optimizer:
    """`optax.adagrad`, with the same results."""
    fields = _adagrad_fields("adagrad", initial_accumulator_value, eps)
    return _optimizer(Rule.ADAGRAD, learning_rate, weight_decay, implementation, **fields)


def rowwise_adagrad(
    learning_rate: LearningRate,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    weight_decay: ArrayLike = 0.0,
    implementation: Implementation = None,
) -> Optimizer:
    """Adagrad with one accumulator a row, which sums the mean squares of its gradients."""
    fields = _adagrad_fields("rowwise_adagrad", initial_accumulator_value, eps)
    return _optimizer(Rule.ROWWISE_ADAGRAD, learning_rate, weight_decay, implementation, **fields)


def adam(
    learning_rate: LearningRate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    weight_decay: ArrayLike = 0.0,
    implementation: Implementation = None,
) -> Optimizer:
    """`torch.optim.SparseAdam`, with the keywords of `optax.adam`.

    A row's averages move only in the steps that look it up. The bias correction counts all steps.
    """
    op = "adam"
    settings = Settings(
        mean_share=1 - _scalar(op, "b1", b1, 0, 1),
        square_share=1 - _scalar(op, "b2", b2, 0, 1),
        eps=_scalar(op, "eps", eps, 0),
        eps_root=_scalar(op, "eps_root", eps_root, 0),
    )
    return _optimizer(
        Rule.ADAM,
        learning_rate,
        weight_decay,
        implementation,
        _settings=settings,
        _nesterov=validate.static_flag(op, "nesterov", nesterov),
        _state_dtype=None if mu_dtype is None else np.dtype(mu_dtype),
    )
