"""Keras 3 layers over a `Table`, for the TensorFlow backend."""

from carls_ops._keras import fitting  # noqa: F401 - wraps Keras's functions.
from carls_ops._keras.embedding import DynamicEmbedding
from carls_ops._keras.features import FeatureEmbedding
from carls_ops._keras.losses import SampledSigmoid, SampledSoftmax
from carls_ops._keras.top_k import TopK

__all__ = ["DynamicEmbedding", "FeatureEmbedding", "SampledSigmoid", "SampledSoftmax", "TopK"]
