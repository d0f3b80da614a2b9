"""Recognizes quantized weights, whose codes would otherwise load as if they were values."""

import re

import jax.numpy as jnp
import numpy as np

from jaxops._src.checkpoints.foreign import is_tensor

# torch.ao packs a module's weights into objects, which need not be tensors.
_PACKED = re.compile(r"(.*?)(?:_all_weight_values|_packed_params|_packed_weight).*")
_TENSOR_NAMES = (
    r"SCB|weight_format",  # bitsandbytes, 8 bits
    r"(?:weight\w*\.)?(?:absmax|quant_map|quant_state\..*)",  # bitsandbytes, 4 bits
    r"qweight|qzeros|scales",  # GPTQ and AWQ
    r"(?:weight|bias)\w*_(?:scale\w*|zero_point|packed)|scale_weight",  # float8 and compressed
    r"weight\w*\._(?:data|scale)",  # Quanto
    r"zero_point|weight_fake_quant\..*",  # torch.ao, also while it trains for quantization
)
_TENSOR = re.compile(rf"(.*?)(?:{'|'.join(_TENSOR_NAMES)})")


def quantized_owner(key: str, value: object) -> str | None:
    """If this item shows that a module is quantized, what that module's keys start with."""
    match = _PACKED.fullmatch(key)
    if match is None and is_tensor(value):
        match = _TENSOR.fullmatch(key)
    return match[1] if match else None


def quantized_error(op: str, key: str) -> ValueError:
    return ValueError(
        f"{op}: state_dict is quantized: it has {key!r} in place of a plain weight. "
        "Load the float model's weights."
    )


def refuse_codes(op: str, name: str, weight: np.ndarray) -> None:
    if jnp.issubdtype(weight.dtype, jnp.integer):
        raise ValueError(
            f"{op}: {name} has dtype {weight.dtype}, so it is taken to be quantized. Load the "
            "float model's weights or, if these integers are the values, cast them to floats."
        )
