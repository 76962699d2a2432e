"""Three small classifiers of 28 × 28 images, in Keras and in PyTorch, and two other networks."""

import keras
from keras import layers


def mlp():
    hidden = [layers.Dense(64, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input([28, 28]), layers.Flatten(), *hidden, layers.Dense(10)])


def cnn():
    convolutions = [layers.Conv2D(n, 3, 2, activation="relu") for n in (16, 32)]
    start = [keras.Input([28, 28]), layers.Reshape([28, 28, 1])]
    return keras.Sequential([*start, *convolutions, layers.Flatten(), layers.Dense(10)])


def transformer(width=32, blocks=2):
    """Each row of the image is a token."""
    images = keras.Input([28, 28])
    x = layers.EinsumDense("abc,cd->abd", (28, width), bias_axes="bd")(images)
    for _ in range(blocks):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, width // 2)(normed, normed)
        x = x + layers.Dense(width)(layers.Dense(2 * width, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


NETWORKS = {"MLP": mlp, "CNN": cnn, "Transformer": transformer}


def autoencoder():
    hidden = [layers.Dense(n, "tanh") for n in (200, 200, 50, 200, 200)]
    return keras.Sequential([keras.Input([784]), *hidden, layers.Dense(784)])


def resnet(side):
    return keras.applications.ResNet50(
        weights=None, input_shape=(side, side, 3), classifier_activation=None
    )


def compiled(name, optimizer, **arguments):
    large = {"ResNet50": lambda: resnet(64), "ResNet50 for a GPU": lambda: resnet(128)}
    model = {**NETWORKS, "autoencoder": autoencoder, **large}[name]()
    losses = keras.losses
    loss = (
        losses.BinaryCrossentropy if name == "autoencoder" else losses.SparseCategoricalCrossentropy
    )
    model.compile(optimizer, loss(from_logits=True), **arguments)
    return model


def in_pytorch(name):
    import torch
    from torch import nn

    class Block(nn.Module):
        """Written out, since `vmap` has no rule for PyTorch's fused attention on a CPU."""

        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
            self.mlp = nn.Sequential(
                nn.LayerNorm(32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)
            )

        def forward(self, x):
            q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            x = x + self.out(((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.places = nn.Linear(28, 32, False), nn.Parameter(torch.zeros(28, 32))
            self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(32, 10)

        def forward(self, x):
            return self.head(self.blocks(self.embed(x) + self.places).mean(1))

    if name == "MLP":
        hidden = [nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))
    if name == "CNN":
        hidden = [nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
        return nn.Sequential(nn.Unflatten(1, (1, 28)), *hidden, nn.Flatten(), nn.Linear(1152, 10))
    return Transformer()
