"""Keras 3 layers over a `Table`, for the TensorFlow backend."""

from carls_ops._layers import fitting  # noqa: F401 - wraps Keras's functions.
from carls_ops._layers.embedding import DynamicEmbedding
from carls_ops._layers.features import FeatureEmbedding
from carls_ops._layers.losses import SampledSigmoid, SampledSoftmax
from carls_ops._layers.top_k import TopK

__all__ = ["DynamicEmbedding", "FeatureEmbedding", "SampledSigmoid", "SampledSoftmax", "TopK"]
