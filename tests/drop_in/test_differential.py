"""Each program gives with a twin what it gives with the original, unless the docs say otherwise."""

import warnings

import keras
import pytest

import tfgradkit as gk
from tests.drop_in import fitting, looping, saving, subclassing  # noqa: F401
from tests.drop_in.registry import DIFFERENCES, PROGRAMS
from tests.support import ROOT, close

_TABLE = (ROOT / "docs/switching.md").read_text().partition("## From other libraries")[0]
ROWS = {line.split(" | ")[0][2:] for line in _TABLE.splitlines() if line.startswith("| ")}


def run(name, package, folder, monkeypatch):
    (folder := folder / package.__name__).mkdir()
    monkeypatch.chdir(folder)
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(PROGRAMS[name](package.optimizers))


@pytest.mark.parametrize("name", sorted(set(PROGRAMS) - set(DIFFERENCES)))
def test_a_twin_does_as_its_original(name, tmp_path, monkeypatch):
    expected = run(name, keras, tmp_path, monkeypatch)
    assert expected
    close(run(name, gk, tmp_path, monkeypatch), expected, 1e-4)


@pytest.mark.parametrize("name", sorted(DIFFERENCES))
def test_a_difference_is_real_and_has_its_row(name, tmp_path, monkeypatch):
    def outcome(package):
        try:
            return run(name, package, tmp_path, monkeypatch)
        except Exception:
            return None

    stock, twin = outcome(keras), outcome(gk)
    assert DIFFERENCES[name] in ROWS
    assert stock or twin
    if stock and twin:
        with pytest.raises(AssertionError):
            close(twin, stock, 1e-4)


def test_every_row_has_its_program():
    assert ROWS - {"where", "---"} == set(DIFFERENCES.values())
