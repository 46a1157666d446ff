"""The adapter for Keras 2: `tf_keras`, or the Keras of TensorFlow 2.15."""
