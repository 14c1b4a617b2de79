"""TensorFlow Datasets, read and written without TensorFlow."""
