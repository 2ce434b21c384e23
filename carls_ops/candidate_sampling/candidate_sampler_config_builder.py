"""Builds sampler configs as CARLS does. `carls_ops.samplers` is the shorter way."""

import reprlib
from typing import Any

from carls_lite import _checks
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import (
    BruteForceTopkSamplerConfig,
    CandidateSamplerConfig,
    NegativeSamplerConfig,
    SimilarityType,
)

__all__ = ["brute_force_topk_sampler", "build_candidate_sampler_config", "negative_sampler"]


def negative_sampler(unique: bool, algorithm: str | int) -> NegativeSamplerConfig:
    """Each example draws its own negatives, by `"UNIFORM"`, `"LOG_UNIFORM"` or `"FREQUENCY"`."""
    return NegativeSamplerConfig(
        unique=_checks.flag("unique", unique),
        sampler=_enum_name("algorithm", algorithm, NegativeSamplerConfig.Sampler),
    )


def brute_force_topk_sampler(similarity_type: str | int) -> BruteForceTopkSamplerConfig:
    """Exact search by `"DOT_PRODUCT"` or `"COSINE"`."""
    return BruteForceTopkSamplerConfig(
        similarity_type=_enum_name("similarity_type", similarity_type, SimilarityType)
    )


def build_candidate_sampler_config(
    sampler: NegativeSamplerConfig | BruteForceTopkSamplerConfig,
) -> CandidateSamplerConfig:
    """Wraps a result of the two functions above, for a `DynamicEmbeddingConfig`."""
    if not isinstance(sampler, NegativeSamplerConfig | BruteForceTopkSamplerConfig):
        raise ValueError(
            f"sampler is {reprlib.repr(sampler)}, but must be a NegativeSamplerConfig or a "
            "BruteForceTopkSamplerConfig."
        )
    config = CandidateSamplerConfig()
    config.extension.Pack(sampler)
    return config


def _enum_name(argument: str, value: object, enum: Any) -> str:
    choices = {name: number for name, number in enum.items() if name != "UNKNOWN"}
    for name, number in choices.items():
        if not isinstance(value, bool | float) and value in (name, number):
            return name
    listed = ", ".join(f"{name!r} ({number})" for name, number in choices.items())
    raise ValueError(f"{argument} is {reprlib.repr(value)}, but must be one of {listed}.")
