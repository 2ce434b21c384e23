"""Builds a table's config, fills in its defaults and reads it."""

import base64
import random
from typing import Any, TypeVar

import tensorflow as tf
from google.protobuf.message import Message

from carls_lite import _checks
from carls_lite._table import DTYPES
from carls_ops import initializers, optimizers, samplers
from carls_ops._base.native import kernels
from carls_ops.candidate_sampling import candidate_sampler_config_pb2 as sampler_pb2
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import (
    BruteForceTopkSamplerConfig,
    CandidateSamplerConfig,
    NegativeSamplerConfig,
)
from carls_ops.dynamic_embedding_config_pb2 import (
    DynamicEmbeddingConfig,
    GradientDescentConfig,
    InProtoKnowledgeBankConfig,
)

_M = TypeVar("_M", bound=Message)


def set_keys(config: DynamicEmbeddingConfig, key_dtype: Any, padding_key: Any) -> None:
    padding = _checks.padding_key(padding_key, _name_of(key_dtype))
    if isinstance(padding, bytes):
        config.string_padding_key = padding
    else:
        config.key_type, config.int64_padding_key = DynamicEmbeddingConfig.INT64, padding


def set_dtype(config: DynamicEmbeddingConfig, dtype: str | tf.DType) -> None:
    name = _checks.choice("dtype", _name_of(dtype), DTYPES)
    config.value_type = getattr(DynamicEmbeddingConfig, name.upper())


def _name_of(dtype: Any) -> Any:
    return dtype.name if isinstance(dtype, tf.DType) else dtype


def set_optimizer(config: DynamicEmbeddingConfig, optimizer: GradientDescentConfig | None) -> bool:
    """Enters it, unless it is `None`. Returns whether the config had that one already."""
    if optimizer is None:
        return True
    _checks.instance("optimizer", optimizer, GradientDescentConfig, " from carls.optimizers")
    before = with_defaults(config, 0)
    config.gradient_descent_config.CopyFrom(optimizer)
    return with_defaults(config, 0) == before


def with_defaults(
    given: DynamicEmbeddingConfig, default_seed: int | None = None
) -> DynamicEmbeddingConfig:
    """Returns a checked copy with every default filled in. Without any seed, it draws one."""
    config = DynamicEmbeddingConfig()
    config.CopyFrom(given)
    _fill_keys(config)
    _fill_bank(config)
    _fill_optimizer(config.gradient_descent_config)
    if not config.HasField("min_count"):
        config.min_count = 1
    if not config.HasField("seed"):
        if config.knowledge_bank_config.initializer.use_deterministic_seed:
            default_seed = 0
        # keras.utils.set_random_seed seeds this generator.
        config.seed = random.getrandbits(63) if default_seed is None else default_seed
    kernels.check_table(config.SerializeToString())
    if config.HasField("sketch_bytes") and config.min_count == 1:
        raise ValueError(
            f"sketch_bytes is {config.sketch_bytes}, but only min_count needs a sketch."
        )
    if config.sketch_bytes == kernels.DEFAULT_SKETCH_BYTES:  # As in the configs of older saves.
        config.ClearField("sketch_bytes")
    # Each raises if the sampler is bad.
    default_sampler(config)
    similarity(config)
    return config


def _fill_keys(config: DynamicEmbeddingConfig) -> None:
    own, other = "string_padding_key", "int64_padding_key"
    default: bytes | int = b""
    if config.key_type == DynamicEmbeddingConfig.INT64:
        own, other, default = other, own, -1
    if config.HasField(other):
        raise ValueError(
            f"{other} is {getattr(config, other)!r}, but this key_type takes {own} instead."
        )
    config.key_type = config.key_type  # Marks it as set.
    if not config.HasField(own):
        setattr(config, own, default)


def _fill_bank(config: DynamicEmbeddingConfig) -> None:
    bank = config.knowledge_bank_config
    if bank.extension.type_url and not bank.extension.Unpack(InProtoKnowledgeBankConfig()):
        raise ValueError(
            f"knowledge_bank_config.extension is a {bank.extension.TypeName()}, but must be unset "
            "or a carls.InProtoKnowledgeBankConfig."
        )
    bank.ClearField("extension")
    if bank.initializer.WhichOneof("initializer") is None:
        bank.initializer.MergeFrom(initializers.uniform())


def _fill_optimizer(optimizer: GradientDescentConfig) -> None:
    default = optimizers.adagrad()
    if optimizer.WhichOneof("optimizer") is None:
        optimizer.learning_rate = optimizer.learning_rate or default.learning_rate
        optimizer.adagrad.CopyFrom(default.adagrad)
    optimizer.weight_decay = optimizer.weight_decay  # Marks it as set.
    name = optimizer.WhichOneof("optimizer")
    assert name is not None
    rule = getattr(optimizer, name)
    for field, value in getattr(getattr(optimizers, name)(), name).ListFields():
        if field.has_presence and not rule.HasField(field.name):
            setattr(rule, field.name, value)


def slots(config: DynamicEmbeddingConfig) -> dict[str, range]:
    """Returns the names of a row's slots, and which floats of its state each is."""
    dim = config.embedding_dimension
    return {
        "adagrad": {"accumulator": range(dim)},
        "rowwise_adagrad": {"accumulator": range(1)},
        "adam": {"m": range(dim), "v": range(dim, 2 * dim)},
        "ftrl": {"accumulator": range(dim, 2 * dim), "linear": range(dim)},
    }.get(config.gradient_descent_config.WhichOneof("optimizer") or "", {})


def dtype(config: DynamicEmbeddingConfig) -> str:
    return DTYPES[config.value_type]


def key_dtype(config: DynamicEmbeddingConfig) -> tf.DType:
    return tf.int64 if config.key_type == DynamicEmbeddingConfig.INT64 else tf.string


def padding_key(config: DynamicEmbeddingConfig) -> bytes | int:
    return config.int64_padding_key if key_dtype(config) == tf.int64 else config.string_padding_key


def default_sampler(config: DynamicEmbeddingConfig) -> bytes:
    """Returns what `sampler=None` means under this config, in the form that the ops take."""
    sampler = config.candidate_sampler_config
    has_negatives = isinstance(_unpack(sampler), NegativeSamplerConfig)
    return serialize_sampler(sampler if has_negatives else samplers.frequency())


def serialize_sampler(sampler: CandidateSamplerConfig) -> bytes:
    """Returns a checked `NegativeSamplerConfig` with its defaults filled in, serialized."""
    _checks.instance("sampler", sampler, CandidateSamplerConfig, " from carls.samplers")
    negatives = _unpack(sampler)
    if not isinstance(negatives, NegativeSamplerConfig):
        held = sampler.extension.TypeName() or "nothing"
        raise ValueError(f"sampler holds {held}, but must hold a NegativeSamplerConfig.")
    negatives.sampler = negatives.sampler or NegativeSamplerConfig.FREQUENCY
    if negatives.sampler == NegativeSamplerConfig.FREQUENCY and not negatives.HasField("power"):
        negatives.power = _unpack(samplers.frequency()).power
    serialized = negatives.SerializeToString()
    kernels.check_sampler(serialized)
    return serialized


def similarity(config: DynamicEmbeddingConfig) -> str:
    """Returns the similarity that the config names for a search, else the dot product."""
    search = _unpack(config.candidate_sampler_config)
    if not isinstance(search, BruteForceTopkSamplerConfig):
        return "dot"
    if search.similarity_type not in sampler_pb2.SimilarityType.values():
        raise ValueError(
            f"similarity_type is {search.similarity_type}, but must be DOT_PRODUCT or COSINE."
        )
    return "cosine" if search.similarity_type == sampler_pb2.COSINE else "dot"


def _unpack(sampler: CandidateSamplerConfig) -> Any:
    if not sampler.extension.type_url:
        return None
    for message in (NegativeSamplerConfig(), BruteForceTopkSamplerConfig()):
        if sampler.extension.Unpack(message):
            return message
    raise ValueError(
        f"The sampler's extension is a {sampler.extension.TypeName()}, but must be a "
        "NegativeSamplerConfig or a BruteForceTopkSamplerConfig."
    )


def check_same(
    given: DynamicEmbeddingConfig, existing: DynamicEmbeddingConfig, seed: int, what: str
) -> None:
    """Raises unless `given` describes the table that has the config `existing`, the sampler aside.

    `seed` is that table's now, which after a restore is not its config's. Either will do.
    """
    config = with_defaults(given, existing.seed)
    if config.seed == seed:
        config.seed = existing.seed
    found = [
        f"{field.name} is {_show(own)}, not {_show(other)}"
        for field in DynamicEmbeddingConfig.DESCRIPTOR.fields
        if field.name != "candidate_sampler_config"
        and (own := _value(config, field.name)) != (other := _value(existing, field.name))
    ]
    if found:
        raise ValueError(f"{what} has another config: {'; '.join(found)}.")


def to_text(message: Message) -> str:
    """Returns a proto in a form that Keras's configs can hold."""
    return base64.b64encode(message.SerializeToString()).decode()


def from_text(kind: type[_M], text: str) -> _M:
    return kind.FromString(base64.b64decode(text))


def _value(config: Any, field: str) -> object:
    if field == "value_type":
        return DynamicEmbeddingConfig.ValueType.Name(config.value_type)
    is_unset = field in ("max_size", "sketch_bytes") and not config.HasField(field)
    return None if is_unset else getattr(config, field)


def _show(value: object) -> str:
    text = " ".join(str(value).split())
    return text if isinstance(value, int | bytes | str | None) else f"{{{text}}}"
