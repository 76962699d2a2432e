"""Train on scikit-learn's bundled digits with a schedule, clipping and gradient statistics."""

import argparse

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfgradkit as gk


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--plot", metavar="PNG", help="where to save `stats.plot()`")
    args = parser.parse_args(argv)

    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(4)]
    model = keras.Sequential(
        [keras.Input([64]), *hidden, keras.layers.Dense(10, "softmax")], name="digits"
    )
    model.compile(
        optimizer=gk.optimizers.Adam(
            gk.schedules.Noam(d_model=512, warmup_steps=100),
            clip=gk.clipping.ClipByGlobalNorm(1.0),
        ),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    stats = gk.GradientStatsCallback()
    model.fit(x, y, epochs=args.epochs, callbacks=[stats], verbose=2)
    stats.summary()
    if args.plot:
        stats.plot().savefig(args.plot, dpi=90)
    print(f"test accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.3f}")


if __name__ == "__main__":
    main()
