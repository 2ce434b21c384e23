"""Embedding tables that grow as they are trained, with sampled losses and search."""

import importlib as _importlib
import typing as _typing

from carls_ops import _quick_command  # noqa: F401

# isort: split
from carls_lite._credentials import Credentials
from carls_ops import (
    _moved,  # noqa: F401
    callbacks,
    candidate_sampling_ops,
    context,
    dynamic_embedding_ops,
    initializers,
    io_ops,
    kbs_server_helper_pybind,
    layers,
    optimizers,
    samplers,
)
from carls_ops._archive import Archive
from carls_ops._base.native import build_info
from carls_ops._base.results import (
    MostCommon,
    SampledLogits,
    SampledNegatives,
    SampleResult,
    Snapshot,
    TopKResult,
)
from carls_ops._base.server import Server
from carls_ops._base.strategies import join
from carls_ops._models.counter import Counter
from carls_ops._models.evaluation import evaluate
from carls_ops._models.export import export
from carls_ops._models.feature import Feature
from carls_ops._models.in_batch import in_batch_softmax_loss
from carls_ops._models.parts import save_model, tables
from carls_ops._table.table import Table
from carls_ops.candidate_sampling.candidate_sampler_config_builder import (
    brute_force_topk_sampler,
    build_candidate_sampler_config,
    negative_sampler,
)
from carls_ops.candidate_sampling_ops import (
    compute_sampled_logits,
    sampled_sigmoid_loss,
    sampled_softmax_loss,
    top_k,
)
from carls_ops.context import add_to_collection, clear_all_collection, get_all_collection, get_table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig
from carls_ops.dynamic_embedding_ops import (
    DynamicEmbeddingLookup,
    dynamic_embedding_lookup,
    dynamic_embedding_update,
)
from carls_ops.io_ops import restore_knowledge_bank, save_knowledge_bank
from carls_ops.kbs_server_helper_pybind import KbsServerHelper, KnowledgeBankServiceOptions

if _typing.TYPE_CHECKING:
    from carls_ops._recommending.recommender import Recommender
else:

    def __getattr__(name: str) -> object:
        """The recommender brings pandas and PyArrow, which other programs need not wait for."""
        if name != "Recommender":
            raise AttributeError(f"module 'carls_ops' has no attribute {name!r}")
        return _importlib.import_module("carls_ops._recommending.recommender").Recommender


__all__ = [
    "Archive",
    "Counter",
    "Credentials",
    "DynamicEmbeddingConfig",
    "DynamicEmbeddingLookup",
    "Feature",
    "KbsServerHelper",
    "KnowledgeBankServiceOptions",
    "MostCommon",
    "Recommender",
    "SampleResult",
    "SampledLogits",
    "SampledNegatives",
    "Server",
    "Snapshot",
    "Table",
    "TopKResult",
    "add_to_collection",
    "brute_force_topk_sampler",
    "build_candidate_sampler_config",
    "build_info",
    "callbacks",
    "candidate_sampling_ops",
    "clear_all_collection",
    "compute_sampled_logits",
    "context",
    "dynamic_embedding_lookup",
    "dynamic_embedding_ops",
    "dynamic_embedding_update",
    "evaluate",
    "export",
    "get_all_collection",
    "get_table",
    "in_batch_softmax_loss",
    "initializers",
    "io_ops",
    "join",
    "kbs_server_helper_pybind",
    "layers",
    "negative_sampler",
    "optimizers",
    "restore_knowledge_bank",
    "sampled_sigmoid_loss",
    "sampled_softmax_loss",
    "samplers",
    "save_knowledge_bank",
    "save_model",
    "tables",
    "top_k",
]
