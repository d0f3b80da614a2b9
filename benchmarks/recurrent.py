"""LSTM, GRU and RNN, beside `lax.scan` and cuDNN."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks.scan import scan_layers
from benchmarks.workload import Call, Function, Workload, normal, torch_graph, with_gradients
from jaxops._src.primitives.recurrence import Cell, path_on_gpu


@dataclasses.dataclass(frozen=True)
class Model:
    """Time-major, with as many inputs as hidden units."""

    cell: str
    time: int
    batch: int
    hidden: int
    dtype: str
    layers: int = 1
    directions: int = 1
    projection: int | None = None
    ragged: bool = False  # lengths uniform from 1 to `time`
    precision: str = "default"

    def __str__(self) -> str:
        notes = {
            f"to {self.projection}": self.projection,
            f"{self.layers} layers": self.layers > 1,
            "bidirectional": self.directions == 2,
            "ragged": self.ragged,
            self.precision: self.precision != "default",
        }
        shape = f"{self.cell.upper()} {self.time} x {self.batch} x {self.hidden} {self.dtype}"
        return ", ".join([shape, *(note for note, applies in notes.items() if applies)])

    def ours(self, x: Array, params: Any, lengths: Array | None) -> Array:
        op = getattr(jaxops, self.cell)
        return op(x, params, lengths=lengths, time_major=True, precision=self.precision)[0]

    def scan(
        self, x: Array, params: Any, lengths: Array | None, unroll: int, precision: str
    ) -> Array:
        sizes = [self.projection or self.hidden, self.hidden][: 2 if self.cell == "lstm" else 1]
        state = tuple(jnp.zeros((self.layers * self.directions, self.batch, n)) for n in sizes)
        with jax.default_matmul_precision(precision):
            return scan_layers(self.nonlinearity(), x, params, state, lengths, unroll)[0]

    def exact(self, x: Array, params: Any, lengths: Array | None) -> Array:
        wide = jax.tree.map(lambda array: array.astype(np.float32), (x, params))
        return self.scan(wide[0], wide[1], lengths, 1, "highest").astype(self.dtype)

    def nonlinearity(self) -> str:
        return "tanh" if self.cell == "rnn" else self.cell

    def cudnn(self, x: Any, params: Any, lengths: Any, cotangent: Any = None) -> Callable[[], Any]:
        """On a GPU it is a CUDA graph, and float16, with faster kernels, stands for bfloat16."""
        import torch

        is_on_gpu = x.is_cuda
        torch.backends.cudnn.allow_tf32 = self.precision == "default"
        dtype = torch.float32 if self.dtype == "float32" else torch.float16
        options: Any = {"proj_size": self.projection} if self.projection else {}
        options |= {"bidirectional": self.directions == 2, "device": x.device, "dtype": dtype}
        module = getattr(torch.nn, self.cell.upper())(
            self.hidden, self.hidden, self.layers, **options
        )

        def pack(array: Any) -> Any:
            array = array.to(dtype)
            if lengths is None:
                return array
            return torch.nn.utils.rnn.pack_padded_sequence(
                array, lengths.cpu().sort(descending=True)[0]
            )

        def tensor(packed: Any) -> Any:
            return packed if lengths is None else packed.data

        x, dy = pack(x), None if cotangent is None else tensor(pack(cotangent))
        inputs = [tensor(x).requires_grad_(), *module.parameters()]

        def run() -> Any:
            with torch.set_grad_enabled(dy is not None):
                y = tensor(module.train(dy is not None)(x)[0])
            return y if dy is None else torch.autograd.grad(y, inputs, dy)

        return torch_graph(run) if is_on_gpu else run


def build(model: Model, *, backward: bool) -> Call:
    params = jaxops.init_rnn(
        jax.random.key(0, impl="rbg"),
        model.cell,
        model.hidden,
        model.hidden,
        num_layers=model.layers,
        bidirectional=model.directions == 2,
        projection_size=model.projection,
        dtype=model.dtype,
    )
    steps = (model.time, model.batch)
    lengths = np.random.default_rng(0).integers(1, model.time + 1, model.batch, np.int32)
    arguments: list[Any] = [normal((*steps, model.hidden), model.dtype), params]
    arguments.append(jnp.asarray(lengths) if model.ragged else None)
    if backward:
        width = model.directions * (model.projection or model.hidden)
        arguments.append(normal((*steps, width), model.dtype, 1))

    def both(function: Function) -> Function:
        return with_gradients(function, 2) if backward else function

    path = jax.default_backend() == "gpu" and path_on_gpu(
        Cell[model.nonlinearity().upper()],
        model.dtype,
        model.batch,
        model.hidden,
        backward=backward,
        tf32=model.precision == "default",
        directions=model.directions,
    )
    return Call(
        arguments,
        both(model.ours),
        [both(partial(model.scan, unroll=n, precision=model.precision)) for n in (4, 16)],
        model.cudnn,
        reference=both(model.exact),
        tolerance=2e-2 if model.dtype == "bfloat16" else 3e-3,
        path=None if path is False else path.name.lower(),
    )


MODELS: dict[str, tuple[Any, ...]] = {
    # The model, and then must, goal and target for both passes.
    "L1": (Model("lstm", 512, 32, 128, "float32"), 2.2, 4.5),
    "L2": (Model("lstm", 512, 64, 256, "float32"), 4, 7),
    "L3": (Model("lstm", 512, 64, 256, "bfloat16"), 5, 8),
    "L4": (Model("lstm", 512, 64, 512, "bfloat16"), 2.7, 5),
    "L5": (Model("lstm", 256, 64, 1024, "bfloat16"), 1.15, 2.2),
    "L6": (Model("gru", 512, 64, 256, "float32"), 4, 7),
    "L7": (Model("gru", 512, 16, 512, "bfloat16"), 3, 6),
    "L8": (Model("lstm", 128, 1024, 256, "bfloat16"), 1.25, 2.5),
    "L9": (Model("lstm", 35, 20, 650, "float32"), 1.5, 3),
    "L10": (Model("lstm", 2048, 1, 128, "float32"), 2.3, 5),
    "L11": (Model("lstm", 1024, 16, 768, "bfloat16"), 1.3, 1.8),
    "L12": (Model("lstm", 256, 64, 256, "bfloat16", layers=2, directions=2, ragged=True), 2),
    "L13": (Model("lstm", 256, 32, 512, "bfloat16", projection=256), 2),
    "L14": (Model("rnn", 512, 64, 256, "float32"), 2),
    "L15": (Model("lstm", 512, 64, 256, "float32", precision="highest"), 1, None, "xla"),
    "L16": (Model("lstm", 128, 64, 2048, "bfloat16"), 0.97),
}


def workloads() -> list[Workload]:
    return [
        partial(Workload, section="recurrent")(
            f"{name} {label}", str(model), partial(build, model, backward=label == "f+b"), *targets
        )
        for name, (model, *targets) in MODELS.items()
        for label in ("fwd", "f+b")
    ]
