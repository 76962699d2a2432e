"""DistilBERT with LoRA learns which of four packages a line of Python's own docstrings is from.

It needs `pip install keras-hub-nightly huggingface_hub safetensors`, and downloads 270 MB.
Stop it at any time and run it again: it ends with the same weights.
"""

import argparse
import ast
import pathlib
import sysconfig
import zlib

import keras
import numpy as np

import tfgradkit as gk

PACKAGES = ("asyncio", "email", "logging", "unittest")
BATCH, TOKENS = 32, 24


def docstring_lines(each=160):
    """The first lines of `each` docstrings from every package, shuffled, and their labels."""
    random, lines = np.random.default_rng(0), []
    for package in PACKAGES:
        files = pathlib.Path(sysconfig.get_path("stdlib"), package).rglob("*.py")
        nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
        texts = [
            ast.get_docstring(x) for x in nodes if isinstance(x, ast.FunctionDef | ast.ClassDef)
        ]
        firsts = sorted({text.splitlines()[0] for text in texts if text})
        lines += random.choice(firsts, each, replace=False).tolist()
    order = random.permutation(len(lines))
    return np.array(lines, object)[order], order // each


def optimizer_for(blocks, steps):
    """The head has the full rate, and each block 0.8 times that of the one above it."""
    rate = gk.schedules.WarmupStableDecay(2e-3, steps // 10, 0, steps - steps // 10)
    specs = [gk.WeightSpec("bias", weight_decay=0.0)]
    specs += [
        gk.WeightSpec(block, learning_rate_scale=0.8**depth)
        for depth, block in enumerate(reversed(blocks), 1)
    ]
    return gk.optimizers.AdamW(rate, weight_decay=0.01, global_clipnorm=1.0, weight_specs=specs)


class Progress(keras.Model):
    """What training changes: adapters, head, dropout's seeds, the optimizer and the epoch.

    The model's own `save_weights` merges the adapters into the kernels, and loading zeroes them.
    """

    def __init__(self, model):
        super().__init__()
        self.changing = [x for x in model.variables if x.trainable or "seed" in x.name]
        self.epoch = keras.Variable(0, dtype="int32", trainable=False)
        self.optimizer, self.built = model.optimizer, True
        self.optimizer.build(model.trainable_variables)


def train(model, x, y, file, epochs, callbacks):
    """Goes on from `file`, if there is one, and renews it after each epoch."""
    progress = Progress(model)
    if file.exists():
        progress.load_weights(file)
    for epoch in range(int(progress.epoch), epochs):
        order = np.random.default_rng(epoch).permutation(len(x))  # The same after a resume.
        span = {"initial_epoch": epoch, "epochs": epoch + 1}
        model.fit(
            x[order],
            y[order],
            batch_size=BATCH,
            shuffle=False,
            callbacks=callbacks,
            verbose=2,
            **span,
        )
        progress.epoch.assign(epoch + 1)
        progress.save_weights(partial := file.with_name(f"partial.{file.name}"))
        partial.replace(file)


def main(argv=None):
    import keras_hub

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="where to keep the run's progress")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--stop-after", type=int, metavar="EPOCHS", help="to try out resuming")
    args = parser.parse_args(argv)
    args.folder.mkdir(parents=True, exist_ok=True)

    keras.utils.set_random_seed(0)
    model = keras_hub.models.TextClassifier.from_preset(
        "hf://distilbert/distilbert-base-uncased", num_classes=len(PACKAGES)
    )
    model.preprocessor.sequence_length = TOKENS
    model.backbone.enable_lora(rank=8)
    (x, test_x), (y, test_y) = (np.split(part, [512]) for part in docstring_lines())
    blocks = [x for x in model.backbone.layers if x.name.startswith("transformer_layer")]
    model.compile(
        optimizer=optimizer_for(blocks, args.epochs * len(x) // BATCH),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    gk.prepare(model, micro_batch_size=16)

    stats = gk.GradientStatsCallback(keys=["grad_norm", "clip_rate"])
    train(model, x, y, args.folder / "progress.weights.h5", args.stop_after or args.epochs, [stats])
    stats.summary(max_rows=10)
    checksum = zlib.crc32(b"".join(x.numpy().tobytes() for x in model.trainable_weights))
    accuracy = model.evaluate(test_x, test_y, verbose=0, return_dict=True)["accuracy"]
    print(f"weights' checksum {checksum:08x}, test accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
