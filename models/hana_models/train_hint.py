"""The `hana-models train` command that an error suggests for an unsupported array or ratio."""

import math
import shlex
from fractions import Fraction

from hana.errors import InvalidInput
from hana_models.checkpoint import LoadedModel
from hana_models.data.images import CIFAR10
from hana_models.recipe import UnsupportedRatio
from hana_models.registry import find_loaded_model_spec, get_short_name
from hana_models.scheme import RATIO_TOLERANCE, FrameRequest
from hana_models.system import System

SUGGESTED_MINUTES = 30
MAX_RATIO_DENOMINATOR = 100_000


def build_train_hint(weights: LoadedModel, request: FrameRequest) -> str | None:
    """Return a clause that ends with the command that trains weights for a rejected request.

    If the architecture cannot meet the array or the ratio, the clause names the nearest link.

    Args:
        weights: The weights whose `layout` rejected the request.
        request: The requested frame parameters.

    Returns:
        None if the array and the ratio are not the cause, or if training cannot change them.
    """
    system = weights.scheme
    model = find_loaded_model_spec(weights.model)
    if model is None or not isinstance(system, System) or system.any_ratio:
        return None
    ratio = request.ratio or system.ratio
    if (request.n_tx, request.n_rx) == system.default_array:
        try:
            system.layout(request.height, request.width, *system.default_array, ratio, None)
        except InvalidInput:
            pass
        else:
            return None
    antennas = min(request.n_tx, request.n_rx)
    variant = model.get_variant(weights.dataset)
    link_ratio = ratio
    try:
        # The command builds the default preset, whose ratios may differ from these weights'.
        untrained = variant.build_from_preset("compact")
        if not variant.recipe.get_link_config(untrained, antennas, ratio):
            return None
    except UnsupportedRatio as error:
        link_ratio = error.nearest_ratio
    except InvalidInput:
        return None

    array = f"{antennas}x{antennas}"
    fraction = str(Fraction(link_ratio).limit_denominator(MAX_RATIO_DENOMINATOR))
    run_name = f"{get_short_name(weights.model)}.{weights.dataset}.{array}.{fraction}"
    flags = {
        "--antennas": array,
        "--ratio": fraction,
        "--data": "cifar-10-batches-bin" if weights.dataset == CIFAR10 else "photos",
        "--minutes": str(SUGGESTED_MINUTES),
        "--out": f"runs/{run_name.replace('/', '-')}",
    }
    model_argument = f"./{weights.model}" if weights.model.startswith("-") else weights.model
    arguments = [model_argument, *(word for flag in flags.items() for word in flag)]
    is_exact = request.n_tx == request.n_rx and math.isclose(
        link_ratio, ratio, rel_tol=RATIO_TOLERANCE
    )
    link = "this link" if is_exact else "the nearest link that its architecture supports"
    return f"to train weights for {link}, run: hana-models train {shlex.join(arguments)}"
