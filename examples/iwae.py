"""The importance-weighted autoencoder of Burda, Grosse and Salakhutdinov (2016), in a custom loop.

python examples/iwae.py --stages 1 --samples 5 --eval-samples 100
"""

import argparse
import math

import keras
import numpy as np
import tensorflow as tf
from matplotlib import pyplot
from tqdm import tqdm

import tfgradkit as gk

LATENTS, HIDDEN, PIXELS, BATCH_SIZE = 50, 200, 784, 20
STEPS_PER_CALL = 50
SAMPLES_IN_MEMORY = 5000  # While evaluating: images times samples of each.


def network(inputs, outputs, bias="zeros"):
    hidden = [keras.layers.Dense(HIDDEN, "tanh") for _ in range(2)]
    head = keras.layers.Dense(outputs, bias_initializer=bias)
    return keras.Sequential([keras.Input([inputs]), *hidden, head])


class Autoencoder:
    def __init__(self, mean_image):
        mean = np.clip(mean_image, 1e-3, 1 - 1e-3)
        self.encoder = network(PIXELS, 2 * LATENTS)
        self.decoder = network(LATENTS, PIXELS)
        self.decoder.layers[-1].bias.assign(np.log(mean / (1 - mean)))
        self.weights = self.encoder.trainable_weights + self.decoder.trainable_weights

    def log_weights(self, x, z, mean, log_scale):
        """log p(x, z) − log q(z | x), as [image, sample]."""
        logits = tf.reshape(self.decoder(tf.reshape(z, [-1, LATENTS])), [-1, z.shape[1], PIXELS])
        likelihood = tf.reduce_sum(x[:, None] * logits - tf.nn.softplus(logits), -1)
        noise = (z - mean) * tf.exp(-log_scale)
        return likelihood + tf.reduce_sum((noise**2 - z**2) / 2 + log_scale, -1)

    def encode(self, x, noise):
        mean, log_scale = tf.split(self.encoder(x)[:, None], 2, axis=-1)
        return mean + tf.exp(log_scale) * noise, mean, log_scale

    def loss_and_grads(self, x, noise, estimator):
        with tf.GradientTape(persistent=True) as tape:
            z, mean, log_scale = self.encode(x, noise)
            log_weights = self.log_weights(x, z, mean, log_scale)
            loss = tf.reduce_mean(negative_bound(log_weights))
        if estimator == "iwae":
            return loss, tape.gradient(loss, self.weights)
        # DReG (Tucker et al. 2019): the encoder gets only the path derivative, through z, weighted
        # by the normalized importance weights a second time.
        at_z, *decoder_grads = tape.gradient(loss, [z, *self.decoder.trainable_weights])
        at_z *= tf.nn.softmax(log_weights)[..., None]
        return loss, tape.gradient(z, self.encoder.trainable_weights, at_z) + decoder_grads


def negative_bound(log_weights):
    return math.log(log_weights.shape[1]) - tf.reduce_logsumexp(log_weights, 1)


def train(model, dataset, args):
    """Stage i runs 3^i epochs at a rate of 1e-3 · 10^(−i/7)."""
    stage_ends = np.cumsum([3**stage for stage in range(args.stages)])
    rates = [1e-3 * 10 ** (-stage / 7) for stage in range(args.stages)]
    schedule = gk.schedules.Join(rates, stage_ends[:-1] * len(dataset))
    optimizer = gk.optimizers.Adam(schedule, epsilon=1e-4)
    stats = gk.GradientStats().attach(optimizer)

    checkpoint = tf.train.Checkpoint(
        encoder=model.encoder, decoder=model.decoder, optimizer=optimizer, stats=stats
    )
    saver = args.checkpoint and tf.train.CheckpointManager(checkpoint, args.checkpoint, 1)
    if saver:
        saver.restore_or_initialize()
    optimizer.build(model.weights)
    loss_and_grads = tf.function(model.loss_and_grads, jit_compile=True)

    @tf.function
    def run(batches, steps):
        total = 0.0
        for _ in tf.range(steps):
            x = next(batches)
            noise = tf.random.normal([tf.shape(x)[0], args.samples, LATENTS])
            loss, grads = loss_and_grads(x, noise, args.estimator)
            optimizer.apply(grads, model.weights)
            total += loss
        return total

    for epoch in range(int(checkpoint.save_counter), stage_ends[-1]):
        batches, total = iter(dataset), 0.0
        with tqdm(total=len(dataset), desc=f"epoch {epoch + 1}", leave=False) as bar:
            for start in range(0, len(dataset), STEPS_PER_CALL):
                steps = min(STEPS_PER_CALL, len(dataset) - start)
                total += float(run(batches, tf.constant(steps)))
                bar.update(steps)
        result = stats.result()
        print(
            f"epoch {epoch + 1}/{stage_ends[-1]}: loss {total / len(dataset):.2f}, gradient "
            f"variance {result['grad_variance']:.3g}, SNR {result['grad_snr']:.3g}",
            flush=True,
        )
        if saver:
            saver.save()


def evaluate(model, dataset, samples):
    """The mean negative bound, with a few images' samples in memory at a time."""

    @tf.function(jit_compile=True)
    def mean_bound(x, noise):
        return tf.reduce_mean(negative_bound(model.log_weights(x, *model.encode(x, noise))))

    def of_images(x):
        # Once seeded, each eager `tf.random.normal` leaves megabytes behind.
        return mean_bound(x, keras.random.normal([len(x), samples, LATENTS]))

    images = np.concatenate(list(dataset))
    return float(gk.sliced(of_images, slice_size=max(1, SAMPLES_IN_MEMORY // samples))(images))


def save_picture(model, path, side=10):
    means = tf.sigmoid(model.decoder(tf.random.normal([side * side, LATENTS]))).numpy()
    grid = means.reshape(side, side, 28, 28).transpose(0, 2, 1, 3).reshape(side * 28, -1)
    pyplot.imsave(path, grid, cmap="gray", vmin=0, vmax=1)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="PATH", help="file or folder; by default, download")
    parser.add_argument("--dataset", choices=["mnist", "omniglot"], default="mnist")
    parser.add_argument("--binarization", choices=["dynamic", "static"], default="dynamic")
    parser.add_argument("--stages", type=positive, default=3, metavar="N", help="the paper has 8")
    parser.add_argument("--samples", type=positive, default=5, metavar="K", help="in training")
    parser.add_argument("--estimator", choices=["iwae", "dreg"], default="iwae")
    parser.add_argument("--eval-samples", type=positive, default=5000, metavar="K")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="save each epoch, and resume")
    parser.add_argument("--picture", metavar="PNG", help="where to draw samples")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    # A resumed run must not draw the first epochs' batches and noise again.
    resumed = args.checkpoint and tf.train.latest_checkpoint(args.checkpoint)
    keras.utils.set_random_seed(args.seed + (1000 * int(resumed.split("-")[-1]) if resumed else 0))
    load = gk.datasets.load_mnist if args.dataset == "mnist" else gk.datasets.load_omniglot
    data = load(BATCH_SIZE, binarization=args.binarization, path=args.data)
    model = Autoencoder(np.concatenate(list(data.train.rebatch(5000))).mean(0))
    train(model, data.train, args)
    if args.picture:
        save_picture(model, args.picture)
    print(f"test NLL {evaluate(model, data.test, args.eval_samples):.2f}")


if __name__ == "__main__":
    main()
