"""The Keras layers, which `carls_ops.layers` exports, and their place in `fit` and in weights."""
