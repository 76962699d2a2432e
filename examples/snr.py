"""The gradient's signal-to-noise ratio against the number of importance samples k.

The model is the toy Gaussian of Rainforth et al. (2018): z ~ N(μ, I), x ~ N(z, I), and the
proposal N(Ax + b, 2/3 I), with parameters near their optimum. More samples make the IWAE encoder's
gradient worse; DReG (Tucker et al. 2019) makes it better.
"""

import argparse

import numpy as np
import tensorflow as tf
from matplotlib import pyplot

import tfgradkit as gk

DIMENSIONS, POINTS, VARIANCE = 20, 8, 2 / 3
PARTS = ("IWAE encoder", "DReG encoder", "decoder")


def toy_problem():
    """Data, the prior's mean, and each point's proposal mean Ax + b."""
    random = np.random.default_rng(0)
    x = random.normal(size=DIMENSIONS) + random.normal(scale=2**0.5, size=(POINTS, DIMENSIONS))
    prior = x.mean(0) + random.normal(scale=0.01, size=DIMENSIONS)
    matrix = np.eye(DIMENSIONS) / 2 + random.normal(scale=0.01, size=(DIMENSIONS, DIMENSIONS))
    offset = x.mean(0) / 2 + random.normal(scale=0.01, size=DIMENSIONS)
    return [tf.constant(array, tf.float32) for array in (x, prior, x @ matrix + offset)]


def gradients(x, prior, mean, samples, draw):
    """One draw of each estimator: for the proposals' means, and for the prior's."""
    # Under XLA, only the stateless generators obey a seed.
    noise = tf.random.stateless_normal([samples, POINTS, DIMENSIONS], [samples, draw])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([prior, mean])
        z = mean + VARIANCE**0.5 * noise
        log_weights = (
            tf.reduce_sum((z - mean) ** 2 / VARIANCE - (z - prior) ** 2 - (x - z) ** 2, -1) / 2
        )
        bound = tf.reduce_logsumexp(log_weights, 0)
    encoder, decoder, at_z = tape.gradient(bound, [mean, prior, z])
    return encoder, tf.reduce_sum(at_z * tf.nn.softmax(log_weights, 0)[..., None], 0), decoder


def measure(problem, samples, draws):
    stats = gk.GradientStats(decay=None)

    @tf.function(jit_compile=True)
    def run():
        for draw in tf.range(draws):
            stats.update(gradients(*problem, samples, draw))

    run()
    # `grad_snr` is a ratio of squares.
    return [float(each["grad_snr"]) ** 0.5 for each in stats.per_variable().values()]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--samples", type=int, nargs="+", default=[16, 32, 64, 128, 256], metavar="K"
    )
    parser.add_argument("--draws", type=int, default=40_000)
    parser.add_argument("--plot", default="snr.png", metavar="PNG")
    args = parser.parse_args(argv)

    problem = toy_problem()
    ratios = np.array([measure(problem, samples, args.draws) for samples in args.samples])
    figure, panel = pyplot.subplots(figsize=(5.5, 4.4), layout="constrained")
    for name, ratio in zip(PARTS, ratios.T):
        slope = np.polyfit(np.log(args.samples), np.log(ratio), 1)[0]
        print(f"{name}: slope {slope:+.2f}")
        panel.loglog(args.samples, ratio, "o-", label=f"{name}, slope {slope:+.2f}")
    panel.set(xlabel="samples k", ylabel="|mean| / standard deviation")
    panel.set_xticks(args.samples, map(str, args.samples))
    panel.set_xticks([], minor=True)
    figure.legend(loc="outside upper center")
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
