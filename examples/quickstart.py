"""Train on scikit-learn's bundled digits, one of them corrupt, and see what tfgradkit says."""

import argparse

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfgradkit as gk

CORRUPT = 700


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--plot", metavar="PNG", help="where to save `stats.plot()`")
    args = parser.parse_args(argv)

    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    x[CORRUPT] = 255 - 255 * x[CORRUPT]
    print(f"Image {CORRUPT} is inverted and was never scaled down. Watch it be found.\n")

    hidden = [keras.layers.Dense(64, "relu", name=f"hidden_{i}") for i in range(3)]
    head = keras.layers.Dense(10, name="head")
    model = keras.Sequential([keras.Input([64]), *hidden, head], name="digits")
    steps = args.epochs * len(x) // 32
    model.compile(
        optimizer=gk.optimizers.Adam(
            gk.schedules.OneCycle(1e-2, steps), clip=gk.clipping.ClipByGlobalNorm(3.0)
        ),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    stats = gk.GradientStatsCallback(keys=["grad_norm_max", "clip_rate"])
    model.fit(x, y, epochs=args.epochs, callbacks=[stats], verbose=2)
    print()
    stats.summary()
    if args.plot:
        stats.plot().savefig(args.plot, dpi=90)

    if worst := stats.worst_batch():
        print(f"\nThe worst batch's brightest pixel is {float(keras.ops.max(worst[0])):.0f}.")
    print(f"test accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    main()
