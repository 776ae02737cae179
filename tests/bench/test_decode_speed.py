import importlib
import re
import sys
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("decode_speed")
    monkeypatch.setattr(module, "BATCHES", (2,))
    return module


def test_every_part_runs_and_layers_shrink_below_28_percent(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["decode_speed.py", "--tiny", "--no-compile", "--context", "128"])
    assert script.main() == 0
    output = capsys.readouterr().out
    assert output.count("tokens/s") == 11
    assert 26 < float(re.findall(r"GB \(([\d.]+)%\)", output)[0]) < 28


def test_a_failed_part_is_counted_and_the_next_still_runs(script, monkeypatch, capsys):
    monkeypatch.setitem(script.PARTS, "llama", lambda settings: 1 / 0)
    monkeypatch.setattr(sys, "argv", ["decode_speed.py", "llama", "host", "--tiny"])
    assert script.main() == 1
    assert "us a call" in capsys.readouterr().out
