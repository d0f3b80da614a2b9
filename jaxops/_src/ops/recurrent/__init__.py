"""`lstm`, `gru` and `rnn`, as in MXNet, cuDNN and PyTorch."""

from jax import Array, lax

from jaxops._src.core import validate
from jaxops._src.core.native import Implementation
from jaxops._src.core.recurrent_params import LSTMState, Params
from jaxops._src.core.validate import Input
from jaxops._src.ops.recurrent.arguments import check_and_run, check_clip
from jaxops._src.primitives.recurrence import Cell


def lstm(
    x: Input,
    params: Params,
    initial_state: LSTMState | None = None,
    *,
    lengths: Input | None = None,
    resets: Input | None = None,
    time_major: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    key: Array | None = None,
    precision: lax.PrecisionLike = None,
    cell_clip: tuple[float, float] | None = None,
    clip_nan: bool = False,
    implementation: Implementation = None,
) -> tuple[Array, LSTMState]:
    """Runs a stack of LSTM layers over sequences.

    Args:
        x: `[batch, time, features]`, `[time, batch, features]` with `time_major`, or
            `[time, features]`.
        params: `RNNWeights` at `params[layer][direction]`, as from `init_rnn`.
        initial_state: `h` and `c`, each `[layers * directions, batch, size]`. Zero by default.
        lengths: Each sequence's steps. Later outputs are 0, and later inputs may hold anything.
            One outside `[0, time]` is invalid: that sequence's results are NaN.
        resets: Booleans, shaped as `x` without its features. True at a step says that a new
            sequence starts there, from a zero state. No value or gradient crosses it.
        time_major: Whether time is the first axis of `x` and `y`.
        reverse: Runs one-direction layers from each sequence's end. `y` stays in input order.
        dropout: The rate of dropout after every layer but the last.
        key: A JAX random key, needed for dropout.
        precision: As for `jnp.dot`. On a GPU, float32 uses TF32 unless this is `"highest"`.
        cell_clip: `(low, high)` clamps the new `c`, which has no gradient where it is clamped.
        clip_nan: With `cell_clip`, turns a NaN `c` into `low`. The gradients may then be NaN.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where they are faster.

    Returns:
        `y`, with the directions side by side, and the state at each sequence's end.
    """
    if not isinstance(initial_state, LSTMState | None):
        raise TypeError(
            f"lstm: initial_state must be an LSTMState, got {type(initial_state).__name__}. "
            "Pass LSTMState(h=..., c=...): PyTorch's pair is (h, c), and Flax's is (c, h)."
        )
    y, state = check_and_run(
        validate.make_caller("lstm", implementation),
        Cell.LSTM,
        x,
        params,
        initial_state and {f"initial_state.{k}": v for k, v in initial_state._asdict().items()},
        lengths=lengths,
        resets=resets,
        time_major=time_major,
        reverse=reverse,
        dropout=dropout,
        key=key,
        precision=precision,
        clip=check_clip("lstm", cell_clip, clip_nan),
    )
    return y, LSTMState(*state)


def gru(
    x: Input,
    params: Params,
    initial_state: Input | None = None,
    *,
    lengths: Input | None = None,
    resets: Input | None = None,
    time_major: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    key: Array | None = None,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Runs a stack of GRU layers. The reset gate multiplies `h @ w_hn + b_hn`, as in PyTorch.

    The arguments and results are those of `lstm`, with one array `h` for a state.
    """
    y, (h,) = check_and_run(
        validate.make_caller("gru", implementation),
        Cell.GRU,
        x,
        params,
        None if initial_state is None else {"initial_state": initial_state},
        lengths=lengths,
        resets=resets,
        time_major=time_major,
        reverse=reverse,
        dropout=dropout,
        key=key,
        precision=precision,
    )
    return y, h


def rnn(
    x: Input,
    params: Params,
    initial_state: Input | None = None,
    *,
    nonlinearity: str = "tanh",
    lengths: Input | None = None,
    resets: Input | None = None,
    time_major: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    key: Array | None = None,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Runs a stack of Elman layers, whose `nonlinearity` is `"tanh"` or `"relu"`.

    The other arguments and the results are those of `lstm`, with one array `h` for a state.
    """
    validate.check_choice("rnn", "nonlinearity", nonlinearity, ("tanh", "relu"))
    y, (h,) = check_and_run(
        validate.make_caller("rnn", implementation),
        Cell.TANH if nonlinearity == "tanh" else Cell.RELU,
        x,
        params,
        None if initial_state is None else {"initial_state": initial_state},
        lengths=lengths,
        resets=resets,
        time_major=time_major,
        reverse=reverse,
        dropout=dropout,
        key=key,
        precision=precision,
    )
    return y, h
