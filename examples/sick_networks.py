"""Four sick networks and a healthy one, as `summary()` shows them."""

import warnings

import keras
from keras import layers
from sklearn.datasets import load_digits

import tfgradkit as gk


def classifier(name, *body):
    return keras.Sequential([keras.Input([64]), *body, layers.Dense(10, name="head")], name=name)


def healthy():
    return classifier("healthy", *(layers.Dense(32, "relu", name=f"hidden_{i}") for i in range(3)))


def dead_relus():
    never_fires = keras.initializers.Constant(-10.0)
    dead = layers.Dense(32, "relu", bias_initializer=never_fires, name="dead")
    return classifier("dead_relus", layers.Dense(32, "relu", name="before"), dead)


def deep_sigmoids():
    return classifier(
        "deep", *(layers.Dense(32, "sigmoid", name=f"sigmoid_{i}") for i in range(16))
    )


def exploding_recurrence():
    amplifying = keras.initializers.Orthogonal(gain=3.0)
    recurrent = layers.SimpleRNN(64, recurrent_initializer=amplifying, name="recurrent")
    return classifier("exploding", layers.Reshape([64, 1]), recurrent)


def disconnected():
    class Forgetful(keras.Model):
        def __init__(self):
            super().__init__(name="disconnected")
            self.used = layers.Dense(32, "relu", name="used")
            self.forgotten = layers.Dense(32, "relu", name="forgotten")
            self.head = layers.Dense(10, name="head")

        def call(self, x):
            hidden = self.used(x)
            self.forgotten(hidden)  # Its result should have gone to the head.
            return self.head(hidden)

    return Forgetful()


def examine(model):
    images, labels = load_digits(return_X_y=True)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(gk.optimizers.SGD(0.01, global_clipnorm=1.0), loss)
    stats = gk.GradientStatsCallback()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")  # The table will say so.
        model.fit(images / 16, labels, callbacks=[stats], verbose=0)
    return stats


def main():
    keras.utils.set_random_seed(0)
    for make in (healthy, dead_relus, deep_sigmoids, exploding_recurrence, disconnected):
        print(f"\n== {make.__name__} ==")
        examine(make()).summary()


if __name__ == "__main__":
    main()
