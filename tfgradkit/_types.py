"""The back end's types, by name only, so that importing them imports no back end."""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    Array: TypeAlias = tf.Tensor
    Variable: TypeAlias = keras.Variable | tf.Variable
    Grad: TypeAlias = tf.Tensor | tf.IndexedSlices | None  # One weight's, as users give it.
    Strategy: TypeAlias = tf.distribute.Strategy
else:
    Array = Variable = Grad = Strategy = object

Nest: TypeAlias = Any  # An array, or whatever structure of them a user's function takes or gives.
