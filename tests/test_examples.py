"""Each example beats its baseline after a short run."""

import codecs
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import language_model

ROOT = Path(__file__).parents[1]
TEXT = "Grüße, 世界.\n" * 100


def scores(example, *arguments):
    """The held-out score, and then the baselines'."""
    command = [sys.executable, "-m", f"examples.{example}", *arguments]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [
        float(x) for x in re.findall(r"(?m)^(?:Held-out .*|\S+ baseline): ([\d.]+)", run.stdout)
    ]


def test_the_quickstart_beats_its_baseline():
    accuracy, majority = scores("quickstart", "--epochs", "1")
    assert accuracy > 2 * majority


def test_the_language_model_beats_its_baseline():
    bits, bigram = scores("language_model", "--steps", "45")
    assert bits < bigram


def test_the_graph_network_beats_its_baselines():
    accuracy, without_edges, majority = scores("graph_network", "--steps", "12")
    assert accuracy > without_edges + 5 > majority + 5


def test_the_agent_remembers_its_cue():
    right, memoryless = scores("recurrent_ppo", "--rollouts", "60")
    assert right > 3 * memoryless


def test_the_min_gru_recalls_from_a_stream():
    accuracy, chance = scores("min_gru", "--steps", "150")
    assert accuracy > 6 * chance


def test_the_sharded_table_beats_its_baseline():
    accuracy, untrained = scores("sharded_table", "--steps", "60")
    assert accuracy > untrained + 20


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_gives_the_encoding(tmp_path, encoding):
    (path := tmp_path / "text").write_bytes(f"\ufeff{TEXT}".replace("\n", "\r\n").encode(encoding))
    assert language_model.read_text(path, None) == TEXT


def test_an_encoding_can_be_named(tmp_path):
    (path := tmp_path / "text").write_bytes(TEXT.encode("gb18030"))
    assert language_model.read_text(path, "gb18030") == TEXT


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (None, None, "Cannot read"),
        (b"", None, "is empty"),
        (codecs.BOM_UTF8, None, "is empty"),
        (b"short", None, "only 5 characters"),
        (b"caf\xe9 ", None, "is not utf-8 text.*--encoding"),
        (b"a\0b\0", None, "NUL"),
        (b"text", "no-such", "no text encoding"),
    ],
)
def test_a_bad_text_is_explained(tmp_path, data, encoding, message):
    path = tmp_path / "text"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        language_model.read_text(path, encoding)


def test_rare_characters_share_a_symbol():
    symbols, ids = language_model.encode("aab" * 9 + "".join(map(chr, range(0x4E00, 0x5E00))))
    assert len(symbols) == language_model.MOST_SYMBOLS
    assert "".join(symbols[i] for i in [*ids[:3], ids[-1]]) == "aab\ufffd"
