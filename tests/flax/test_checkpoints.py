"""PyTorch's weights as people save them, through `convert` and every module's `from_torch`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops.linen
import jaxops.nnx
from jaxops import convert
from tests.cases import normal
from tests.tolerance import assert_close, assert_equal, wide

pytestmark = pytest.mark.quick

_RNG = np.random.default_rng(0)
_GRU = {"weight_ih_l0": (6, 3), "weight_hh_l0": (6, 2), "bias_ih_l0": 6, "bias_hh_l0": 6}
GRU = {name: normal(_RNG, shape) for name, shape in _GRU.items()}
TABLE = {"weight": normal(_RNG, (5, 2))}
TABLES = {"0.weight": normal(_RNG, (5, 2)), "1.weight": normal(_RNG, (4, 2))}
# A clean state dict, and a function that loads it.
LOADERS = {
    "convert": (GRU, convert.from_torch),
    "nnx.GRU": (GRU, lambda *a: nnx.state(jaxops.nnx.GRU.from_torch(*a), nnx.Param)),
    "linen.GRU": (GRU, jaxops.linen.GRU(2).from_torch),
    "nnx.Embed": (TABLE, lambda *a: nnx.state(jaxops.nnx.Embed.from_torch(*a))),
    "linen.EmbeddingBag": (TABLE, jaxops.linen.EmbeddingBag(5, 2).from_torch),
    "nnx.Collection": (
        TABLES,
        lambda *a: nnx.state(jaxops.nnx.EmbeddingBagCollection.from_torch(*a)),
    ),
    "linen.Collection": (TABLES, jaxops.linen.EmbeddingBagCollection([5, 4], 2).from_torch),
}
every_loader = pytest.mark.parametrize(("clean", "load"), LOADERS.values(), ids=LOADERS)


def under(prefix, state_dict):
    return {prefix + key: value for key, value in state_dict.items()}


def inside(wrapper, state_dict):
    return {re.sub(r"(?=(weight|bias)\w*$)", wrapper, key): v for key, v in state_dict.items()}


def replacing(form):
    """Each weight by `form(weight)`, whose keys have `{}` for the weight's name."""

    def save(state_dict):
        saved = {}
        for key, value in state_dict.items():
            owner, name = re.fullmatch(r"(.*?)(\w+)", key).groups()
            saved |= {owner + own.format(name): part for own, part in form(value).items()}
        return saved

    return save


def weight_norm(axis, names=("{}_g", "{}_v")):
    def form(weight):
        kept = None if axis is None else axis % weight.ndim
        others = tuple(a for a in range(weight.ndim) if a != kept)
        norms = np.sqrt((wide(weight) ** 2).sum(others, keepdims=axis is not None))
        return dict(zip(names, [np.float32(norms), weight * np.float32(norms + 3)], strict=True))

    return form


def pruning_the_direction(weight):
    length, direction = weight_norm(0)(weight).values()
    return {"{}_g": length, "{}_v_orig": direction / 2, "{}_v_mask": np.ones_like(weight)}


OTHERS = {"head.0.bias": np.zeros(3), "steps": np.zeros(())}
SAVES = {
    "compiled": (lambda d: under("_orig_mod.", d), ""),
    "parallel and compiled": (lambda d: under("module._orig_mod.net.", d), "net."),
    "wrapped inside": (lambda d: under("net._orig_mod.body.", inside("module.", d)), "net.body."),
    "prefix with its wrapper": (lambda d: under("net.", d), "module.net."),
    "prefix without its dot": (lambda d: under("net.", d) | under("net2.", d), "net"),
    "prefix that is part of a name": (lambda d: under("net_", d), "net_"),
    "Lightning": (lambda d: {"state_dict": under("net.", d) | OTHERS, "epoch": 3}, "net"),
    "training loop": (
        lambda d: {"model": d, "optimizer": {"state": {0: OTHERS}}, "weight_decay": 0.1},
        "",
    ),
    "the module beside a wrapped one": (
        lambda d: d | under("module.", jax.tree.map(np.zeros_like, d)),
        "",
    ),
    **{f"weight norm along {axis}": (replacing(weight_norm(axis)), "") for axis in (0, 1, None)},
    "parametrized weight norm": (
        replacing(weight_norm(0, [f"parametrizations.{{}}.original{i}" for i in (0, 1)])),
        "",
    ),
    "weight norm, pruned": (replacing(pruning_the_direction), ""),
    "weight drop, as in fastai": (replacing(lambda w: {"{}_raw": w, "module.{}": 0 * w}), ""),
    "weight drop, in place": (replacing(lambda w: {"{}_raw": w, "{}": 0 * w}), ""),
    "weight drop, without a copy": (replacing(lambda w: {"module.{}_raw": w}), ""),
}


@every_loader
@pytest.mark.parametrize(("save", "prefix"), SAVES.values(), ids=SAVES)
def test_it_loads_as_the_clean_one_does(clean, load, save, prefix):
    jax.tree.map(assert_close, load(save(clean), prefix), load(clean))


@every_loader
def test_pruned_weights_are_zero(clean, load):
    saved = replacing(lambda weight: {"{}_orig": weight, "{}_mask": np.float32(weight > 0)})(clean)
    jax.tree.map(assert_equal, load(saved), load(jax.tree.map(lambda w: w * (w > 0), clean)))


def test_weight_drop_gives_the_raw_weight_also_by_the_inner_prefix():
    dropped = under("rnn.module.", GRU | {"weight_hh_l0": 0 * GRU["weight_hh_l0"]})
    for prefix in ("rnn.", "rnn.module."):
        params = convert.from_torch(dropped | {"rnn.weight_hh_l0_raw": GRU["weight_hh_l0"]}, prefix)
        jax.tree.map(assert_equal, params, convert.from_torch(GRU))


@pytest.mark.parametrize("name", ["convert", "nnx.GRU", "linen.GRU"])
def test_a_cell_is_one_layer(name):
    load, cell = LOADERS[name][1], {key.removesuffix("_l0"): value for key, value in GRU.items()}
    jax.tree.map(assert_equal, load(under("cell.", cell), "cell"), load(GRU))


def test_a_table_may_be_named_as_a_wrapper_is():
    saved = {
        "module.weight": TABLE["weight"],
        "user.weight": -TABLE["weight"],
        **under("rnn.", GRU),
    }
    tables = jaxops.nnx.EmbeddingBagCollection.from_torch(saved)
    assert_equal([tables.table("module"), -tables.table("user")], [TABLE["weight"]] * 2)


REFUSALS = {
    r"several state dicts fit.*\['model'\], state_dict\['ema'\]": lambda d: {"model": d, "ema": d},
    r"several modules fit.*_orig_mod.*'module\.": lambda d: (
        under("module.", d) | under("_orig_mod.", d)
    ),
    r"(Pass a prefix from|got) \['a\.b\.": lambda d: {"state_dict": under("a.b.", d)},
    "original' in place of": replacing(lambda w: {"parametrizations.{}.original": w}),
    "original0' in place of": replacing(
        lambda w: {"parametrizations.{}.original0": w[:2], "parametrizations.{}.original1": w}
    ),
    "_orig' in place of": replacing(lambda w: {"{}_orig": w, "{}_u": w[0], "{}_v": w[0]}),
    "_scale' in place of": replacing(lambda w: {"{}": w, "{}_scale": w[0]}),
    "quantized.*_all_weight_values": replacing(lambda w: {"_all_weight_values.0.param": None}),
    "quantized.*_packed_params": replacing(lambda w: {"_packed_params._packed_weight": w}),
}


@every_loader
@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_read_one_way_is_refused(clean, load, message):
    with pytest.raises(ValueError, match=f"from_torch: .*{message}"):
        load(REFUSALS[message](clean))


def codes(weight, dtype=np.int8):
    return np.abs(weight * 10).astype(dtype)


SCALE = np.float32([0.5])
QUANTIZED = {
    "bitsandbytes, 8 bits": lambda w: {"{}": codes(w), "SCB": SCALE},
    "bitsandbytes, 4 bits": lambda w: {"{}": codes(w, np.uint8), "{}.absmax": SCALE},
    "bitsandbytes, stored as floats": lambda w: {"{}": w, "{}.quant_state.nf4": SCALE},
    "GPTQ or AWQ": lambda w: {"qweight": codes(w, np.int32), "scales": SCALE},
    "float8": lambda w: {"{}": w.astype(jnp.float8_e4m3fn), "{}_scale_inv": SCALE},
    "float8, with a plain scale": lambda w: {"{}": w.astype(jnp.float8_e4m3fn), "scale": SCALE},
    "compressed": lambda w: {"{}_packed": codes(w, np.int32)},
    "Quanto": lambda w: {"{}._data": codes(w), "{}._scale": SCALE},
    "codes alone": lambda w: {"{}": codes(w, np.int16)},
    "pruned codes": lambda w: {"{}_orig": codes(w), "{}_mask": np.ones_like(w)},
}


@every_loader
@pytest.mark.parametrize("form", QUANTIZED)
def test_quantized_weights_are_refused(clean, load, form):
    with pytest.raises(ValueError, match=r"from_torch: .*quantized"):
        load(under("net.", replacing(QUANTIZED[form])(clean)), "net")


def test_a_quantized_table_is_not_passed_over():
    with pytest.raises(ValueError, match=r"quantized.*'2\.qweight'"):
        jaxops.nnx.EmbeddingBagCollection.from_torch(TABLES | {"2.qweight": codes(SCALE)})


def test_integers_from_mxnet_are_refused():
    with pytest.raises(ValueError, match=r"from_mxnet: flat has dtype int8.*quantized"):
        convert.from_mxnet(np.ones(63, np.int8), "gru", 2, 3)


@every_loader
@pytest.mark.parametrize("name", ["bias", "weight_ch", "weight_ih", "gain"])
@pytest.mark.parametrize("prefix", ["", "net."])
def test_a_tensor_beside_the_weights_is_named(clean, load, name, prefix):
    saved = under(prefix, replacing(lambda weight: {"{}": weight, name: SCALE})(clean))
    with pytest.raises(ValueError, match=rf"from_torch: .*no place for.*{name}'"):
        load({"model": under("module.", saved)}, prefix)


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "nnx.Collection"])
def test_a_submodule_is_named(name):
    clean, load = LOADERS[name]
    with pytest.raises(ValueError, match=r"no place for: \['net\.norm\.weight'\]"):
        load(under("net.", clean | {"norm.weight": SCALE}), "net")


@pytest.mark.parametrize("key", ["bias", "weight_ch"])
def test_a_cell_with_one_bias_or_peepholes_is_refused(key):
    cell = {"weight_ih": np.ones((8, 3)), "weight_hh": np.ones((8, 2)), key: np.ones(8)}
    with pytest.raises(ValueError, match=rf"no place for: \['cell\.{key}'\]"):
        convert.from_torch(under("cell.", cell), "cell")


@pytest.mark.parametrize("key", ["2.weight", "0.projection.weight", "offsets"])
def test_a_collection_names_what_it_lacks(key):
    module = jaxops.nnx.EmbeddingBagCollection([5, 4], 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=rf"no place for: \['bags\.{key}'\]"):
        module.from_torch(under("bags.", TABLES | {key: TABLE["weight"]}), "bags")


@every_loader
def test_notes_and_other_modules_are_ignored(clean, load):
    notes = {"epoch": 3, "loss": np.float64(0.5), "_extra_state": {}, "scales": [1, 2]}
    others = {"network.bias": SCALE, "head.qweight": codes(SCALE), "n_averaged": SCALE}
    jax.tree.map(assert_equal, load(clean | notes), load(clean))
    jax.tree.map(assert_equal, load(under("net.", clean) | others, "net"), load(clean))


def test_pytorchs_float8_without_scales_is_read():
    torch = pytest.importorskip("torch")
    table = torch.tensor([[0.5, -3.0]]).to(torch.float8_e4m3fn)
    module = jaxops.nnx.Embed.from_torch({"weight": table}, param_dtype=np.float32)
    assert_equal(module.embedding[...], [[0.5, -3.0]])


@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)
def test_what_pytorch_itself_saves():
    torch = pytest.importorskip("torch")
    from torch.nn.utils import parametrizations, prune

    torch.manual_seed(0)
    layer, x = torch.nn.GRU(3, 2), torch.randn(4, 3)
    torch.nn.utils.weight_norm(layer, "weight_ih_l0", dim=1)
    prune.l1_unstructured(layer, "bias_hh_l0", 0.5)
    cell = parametrizations.weight_norm(torch.nn.LSTMCell(3, 2), "weight_hh")
    with torch.no_grad():
        layer.weight_ih_l0_g.mul_(3), cell.parametrizations.weight_hh.original0.mul_(3)
    model = torch.nn.DataParallel(torch.nn.ModuleDict({"layer": layer, "cell": cell})).module.cpu()
    saved = {"state_dict": torch.nn.DataParallel(model).cpu().state_dict(), "epoch": 1}
    assert_close(jaxops.gru(x.numpy(), convert.from_torch(saved, "layer"))[0], layer(x)[0].detach())
    y, _ = jaxops.lstm(x[:1].numpy(), convert.from_torch(saved, "cell"))
    assert_close(y, cell(x[:1])[0].detach())

    spectral = parametrizations.spectral_norm(torch.nn.GRU(3, 2), "weight_hh_l0")
    with pytest.raises(ValueError, match="in place of a plain weight"):
        convert.from_torch(spectral.state_dict())
    for module in (torch.nn.LSTM(3, 2), torch.nn.GRUCell(3, 2)):
        quantized = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(module))
        with pytest.raises(ValueError, match="is quantized"):
            convert.from_torch(quantized.state_dict(), "0")
