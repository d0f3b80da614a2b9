"""The docs' code runs, and they name every argument."""

import doctest
import inspect
import re
from pathlib import Path

import jax
import pytest

import jaxops
import jaxops.linen
import jaxops.nnx

pytestmark = [pytest.mark.every_jax, pytest.mark.all_cases]

ROOT = Path(__file__).parents[1]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    ROOT / "benchmarks/README.md",
]
MODULES = ["Embed", "EmbeddingBag", "EmbeddingBagCollection", "LSTM", "GRU", "RNN", "SLSTM"]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # its own use of JAX
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "pycon")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_examples_print_what_the_page_shows(page):
    test = doctest.DocTestParser().get_doctest(
        "\n".join(blocks(page, "pycon")), {}, page.name, None, 0
    )
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert runner.run(test).failed == 0


def test_the_reference_has_each_public_name():
    shown = re.findall(r"(?m)^::: (\S+)", "".join(page.read_text("utf-8") for page in PAGES))
    modules = jaxops, jaxops.convert, jaxops.sparse, jaxops.nnx
    names = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    names.add("jaxops.linen.TrainState")  # Linen's modules are described as NNX's.
    assert sorted(shown) == sorted(
        names - {"jaxops.__version__", "jaxops.convert", "jaxops.sparse"}
    )


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_the_flax_page_names_each_option(api, name):
    # A module passes the options that it does not know on to its base class.
    classes = getattr(getattr(jaxops, api), name).__mro__
    options = {
        parameter.name
        for cls in classes
        if cls.__module__.startswith("jaxops.")
        for parameter in inspect.signature(cls.__init__).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    } - {"self", "name", "parent"}  # The last two are Linen's own.
    page = (ROOT / "docs/reference/flax.md").read_text("utf-8")
    assert "param_dtype" in options
    assert [option for option in options if f"`{option}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
