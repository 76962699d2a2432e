"""The frameworks' types. JAX's are checked as TensorFlow's, and neither is imported in vain."""

from typing import TYPE_CHECKING, Any

import keras

if TYPE_CHECKING:
    import tensorflow as tf

    type Array = tf.Tensor
    type Variable = keras.Variable | tf.Variable
    type Grad = tf.Tensor | tf.IndexedSlices | None  # One weight's, as users give it.
    type Strategy = tf.distribute.Strategy
else:
    Array = Variable = Grad = Strategy = object

type Nest = Any  # An array, or whatever structure of them a user's function takes or gives.

# For `isinstance`: variables, and what holds some without being a layer.
VARIABLES: tuple[Any, ...] = (keras.Variable,)
MODULES: tuple[Any, ...] = ()
if keras.config.backend() == "tensorflow":
    import tensorflow as tf

    VARIABLES, MODULES = (keras.Variable, tf.Variable), (tf.Module,)
