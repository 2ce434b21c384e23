"""How negatives are drawn from the stored rows. Each function returns a `CandidateSamplerConfig`.

With `shared`, one draw serves the whole batch, which is much faster for a given number of
negatives; without, each example draws its own. `unique` draws without replacement. The losses
correct for whichever sampler they are given.
"""

from typing import Any

from carls_lite import _checks
from carls_ops._base.native import kernels
from carls_ops.candidate_sampling.candidate_sampler_config_builder import (
    build_candidate_sampler_config,
)
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import (
    CandidateSamplerConfig,
    NegativeSamplerConfig,
)

__all__ = ["frequency", "log_uniform", "uniform"]


def uniform(*, shared: bool = True, unique: bool = False) -> CandidateSamplerConfig:
    """All rows are equally likely."""
    return _checked(shared, unique, sampler="UNIFORM")


def log_uniform(*, shared: bool = True, unique: bool = False) -> CandidateSamplerConfig:
    """The row at place `r` of `Table.to_tensors()` weighs `log((r + 2) / (r + 1))`."""
    return _checked(shared, unique, sampler="LOG_UNIFORM")


def frequency(
    power: float = 0.75, *, shared: bool = True, unique: bool = False
) -> CandidateSamplerConfig:
    """A row weighs `(count + 1) ** power`, for a power from -4 to 4. This is the default."""
    return _checked(shared, unique, sampler="FREQUENCY", power=_checks.number("power", power))


def _checked(shared: bool, unique: bool, **fields: Any) -> CandidateSamplerConfig:
    sampler = NegativeSamplerConfig(
        shared=_checks.flag("shared", shared), unique=_checks.flag("unique", unique), **fields
    )
    kernels.check_sampler(sampler.SerializeToString())
    return build_candidate_sampler_config(sampler)
