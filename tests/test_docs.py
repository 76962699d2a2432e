"""The code in the README and the docs runs, and so does each example, at a small size."""

import ast
import re

import keras
import numpy as np
import pytest
import scipy.io

import tfgradkit as gk
from examples import corrupted_batches, fine_tune, iwae, quickstart, sick_networks, snr, transformer
from scripts import plot_schedules, write_stubs
from tests.datasets.fixtures import write_idx
from tests.support import ROOT, close, mirrored, output_of, start_python, tf
from tfgradkit.datasets import mnist

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
del CODE["jax.md"]  # It runs with JAX's tests.


@pytest.fixture(autouse=True)
def _small_mnist_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_idx(tmp_path / "mnist", lambda name: name + ".gz", zipped=True, classes=10)
    monkeypatch.setattr(mnist, "fetch", lambda remote: str(folder / remote.name))


@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_a_pages_code_runs(page, monkeypatch):
    strategy = mirrored()  # A second one's collective ops would collide with other tests'.
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda: strategy)
    names = {"__name__": "page"}
    for block in CODE[page]:
        exec(block, names)
    assert names["gk"] is gk


def last_number(capsys):
    return float(capsys.readouterr().out.split()[-1])


def test_quickstart(capsys, tmp_path):
    quickstart.main(["--epochs", "4", "--plot", "plot.png"])
    assert last_number(capsys) > 0.85
    assert (tmp_path / "plot.png").exists()


def test_transformer(capsys):
    transformer.main(["--epochs", "1"])
    assert last_number(capsys) < np.log(transformer.LETTERS)


def test_sick_networks(capsys):
    sick_networks.main()
    assert capsys.readouterr().out.count("Nothing looks wrong") == 1


def test_corrupted_batches(capsys):
    corrupted_batches.main(["--steps", "45", "--seeds", "1"])
    none, *clipped, too_early, both = (
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]
    )
    assert none > max(*clipped, both)
    assert too_early == none  # `SkipSpikes` does not know half of its window yet.


def test_snr(capsys):
    snr.main(["--samples", "16", "128", "--draws", "10000"])
    close(
        [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()],
        [-0.5, 0.5, 0.5],
        0,
        0.25,
    )


def test_replicas_and_resume(tmp_path):
    def run(folder, *arguments):
        return start_python(
            "examples/replicas_and_resume.py", tmp_path / folder, "--epochs", "2", *arguments
        )

    uncut = run("uncut")
    assert output_of(run("cut", "--stop-after", "1")).splitlines() == ["epoch 1: 7 updates"]
    resumed, whole = (output_of(process).splitlines() for process in (run("cut"), uncut))
    assert resumed[:-1] == ["epoch 2: 14 updates"]
    close(*(float(lines[-1].split()[-1]) for lines in (resumed, whole)))


def test_a_run_with_adapters_resumes_as_if_uncut(tmp_path):
    x, y = np.random.rand(64, 8), np.random.rand(64, 4)

    def trained(file, epochs):
        keras.utils.set_random_seed(0)
        block = keras.layers.Dense(4, lora_rank=2, name="block")
        model = keras.Sequential([keras.Input([8]), block, keras.layers.Dropout(0.2)])
        model.compile(fine_tune.optimizer_for([block], 10), "mse")
        fine_tune.train(model, x, y, tmp_path / f"{file}.weights.h5", epochs, [])
        return block.lora_kernel_b.numpy()

    early, resumed, uncut = trained("cut", 1), trained("cut", 2), trained("uncut", 2)
    np.testing.assert_array_equal(resumed, uncut)
    assert not np.allclose(early, uncut)


def test_iwae_resumes_and_draws(capsys, tmp_path):
    arguments = ["--checkpoint", "run", "--eval-samples", "3", "--estimator", "dreg"]
    iwae.main([*arguments, "--stages", "1"])
    capsys.readouterr()
    iwae.main([*arguments, "--stages", "2", "--picture", "samples.png"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines] == ["2/4:", "3/4:", "4/4:", "NLL"]
    assert (tmp_path / "samples.png").exists()


def test_iwae_on_omniglot(capsys):
    scipy.io.savemat(
        "drawings.mat", {"data": np.full((784, 1400), 0.5), "testdata": np.full((784, 9), 0.5)}
    )
    iwae.main(
        [
            "--dataset",
            "omniglot",
            "--binarization",
            "static",
            "--data",
            "drawings.mat",
            "--stages",
            "1",
            "--eval-samples",
            "50",
        ]
    )
    close(last_number(capsys), 784 * np.log(2), 0.05)


def test_iwae_on_real_mnist(capsys, data_folder):
    iwae.main(["--data", data_folder, "--stages", "1", "--samples", "5", "--eval-samples", "100"])
    assert 113 < last_number(capsys) < 118  # A separate PyTorch implementation gives 115.3.


def test_the_schedules_picture_shows_every_schedule(tmp_path):
    plot_schedules.main("schedules.png")
    drawn = {call.partition("(")[0] for call in plot_schedules.CALLS}
    assert set(gk.schedules.__all__) - drawn == {"Schedule", "from_params"}
    assert (tmp_path / "schedules.png").exists()


def test_editors_see_every_twins_arguments_and_docstring():
    classes = {
        node.name: node
        for node in ast.parse(write_stubs.STUB.read_text()).body
        if isinstance(node, ast.ClassDef)
    }
    for name, twin in gk.optimizers.twins.TWINS.items():
        declared = {node.arg for node in ast.walk(classes[name]) if isinstance(node, ast.arg)}
        assert set(twin.__signature__.parameters) <= declared, "run scripts/write_stubs.py"
        assert ast.get_docstring(classes[name]).split() == twin.__doc__.split()
