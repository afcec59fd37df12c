"""All that kerasx does in a way of its own on TensorFlow and tf.distribute."""
