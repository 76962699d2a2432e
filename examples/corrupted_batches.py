"""Train on digits of which a few batches are corrupted, under several kinds of clipping."""

import argparse

import keras
import numpy as np
from sklearn.datasets import load_digits

import tfgradkit as gk

BATCH_SIZE = 32
CLIPPERS = {
    "no clipping": lambda: None,
    "ClipByGlobalNorm(1.0)": lambda: gk.clipping.ClipByGlobalNorm(1.0),
    "AutoClip()": gk.clipping.AutoClip,
    "ZClip()": gk.clipping.ZClip,
    "AdaGC()": gk.clipping.AdaGC,
    "SkipSpikes()": gk.clipping.SkipSpikes,
    "SkipSpikes(), then 1.0": lambda: [gk.clipping.SkipSpikes(), gk.clipping.ClipByGlobalNorm(1.0)],
}


def final_loss(clipper, steps, seed):
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    random = np.random.default_rng(seed)
    rows = random.integers(1400, size=(steps, BATCH_SIZE))
    x, y = images[rows], labels[rows]
    # One batch in 50 has pixels 100 times too bright, and labels drawn at random.
    corrupted = np.arange(steps) % 50 == 39
    x[corrupted] *= 100
    y[corrupted] = random.integers(10, size=y[corrupted].shape)

    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input([64]), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(gk.optimizers.SGD(0.05, momentum=0.9, clip=clipper), loss)
    model.fit(x.reshape(-1, 64), y.reshape(-1), batch_size=BATCH_SIZE, shuffle=False, verbose=0)
    return model.evaluate(images[1400:], labels[1400:], verbose=0)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    print("Final loss on clean held-out digits, for each seed:")
    for name, make in CLIPPERS.items():
        losses = [final_loss(make(), args.steps, seed) for seed in range(args.seeds)]
        print(f"{name:22}", *(f"{loss:7.3f}" for loss in losses))


if __name__ == "__main__":
    main()
