"""The Keras layers. `carls_ops.layers` exports them."""
