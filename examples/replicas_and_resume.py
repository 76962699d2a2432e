"""A custom loop on two replicas, with accumulation, that resumes from its checkpoint.

Stop it at any time and run it again: it ends with the same weights.
"""

import argparse

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import tfgradkit as gk


def two_devices():
    if len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.config.list_logical_devices("GPU")
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.config.list_logical_devices("CPU")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", metavar="FOLDER")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--stop-after", type=int, metavar="EPOCHS", help="to try out resuming")
    args = parser.parse_args(argv)

    strategy = tf.distribute.MirroredStrategy(two_devices())
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    # 29 batches, the last of 5 examples: an epoch ends in mid-window, on unequal pieces.
    batches = tf.data.Dataset.from_tensor_slices((images, labels)).batch(64)
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input([64]), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
        )
        optimizer = gk.optimizers.Adam(0.01, global_clipnorm=1.0, gradient_accumulation_steps=4)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
    saver = tf.train.CheckpointManager(checkpoint, args.checkpoint, max_to_keep=2)
    saver.restore_or_initialize()

    def mean_loss(x, y):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = mean_loss(x, y)  # This piece's own mean: `weight` does the rest.
        grads = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(grads, model.trainable_weights, weight=tf.shape(x)[0])

    run = tf.function(lambda batch: strategy.run(step, batch), reduce_retracing=True)
    for epoch in range(int(checkpoint.save_counter), args.epochs):
        if epoch == args.stop_after:
            return
        for batch in strategy.experimental_distribute_dataset(batches):
            run(batch)
        saver.save()
        print(f"epoch {epoch + 1}: {optimizer.iterations.numpy()} updates")
    optimizer.flush()
    print(f"final loss {mean_loss(images, labels):.6f}")


if __name__ == "__main__":
    main()
