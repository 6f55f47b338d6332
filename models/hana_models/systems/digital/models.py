"""The digital systems that are registered by name."""

from functools import partial

from hana_models.registry import Model
from hana_models.systems.digital import hevc
from hana_models.systems.digital.compression import AVIF, HEVC
from hana_models.systems.digital.ldpc_link import LdpcLink

MODELS = {
    "avif-ldpc": Model(scheme=partial(LdpcLink, AVIF)),
    "hevc-ldpc": Model(
        scheme=partial(LdpcLink, HEVC), extra=hevc.EXTRA, extra_module=hevc.EXTRA_MODULE
    ),
}
