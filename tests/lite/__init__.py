"""The tests that need no TensorFlow. They import nothing from the folder above."""
