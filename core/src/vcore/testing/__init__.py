"""The checks that vcore's own plugins pass. Each raises an AssertionError that says what to mend."""

from vcore.testing._backend import check_backend, masked_attention
from vcore.testing._method import check_method
from vcore.testing._model import check_model
from vcore.testing._sampling import check_cache, check_guidance, check_sampler
from vcore.testing._stage import check_stage
from vcore.testing._transform import check_transform
from vcore.testing._validator import check_validator

__all__ = [
    "check_backend", "check_cache", "check_guidance", "check_method", "check_model", "check_sampler", "check_stage",
    "check_transform", "check_validator", "masked_attention",
]  # fmt: skip
