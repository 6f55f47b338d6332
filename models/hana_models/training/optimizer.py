"""The optimizers of one stage, and their learning rate schedule."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hana_models.recipe import Preset, Recipe
from hana_models.system import System
from hana_models.training.soap import Soap

WARMUP_STEPS = 60
MAX_GRADIENT_NORM = 2.0
DECAY_FRACTION = 0.7
"""The final fraction of a stage in which the trapezoid schedule decays to zero."""


class StageOptimizer:
    """Adam on all parameters, or SOAP on the matrices and Adam on the rest.

    `prepare_step` is the host's part of a step, and `apply_gradients` the device's.

    Args:
        system: Its parameters that require a gradient are trained.
        recipe: Supplies the learning rate multipliers of its modules.
        preset: Supplies the optimizer, the learning rate and the schedule.
    """

    def __init__(self, system: System, recipe: Recipe[Any], preset: Preset) -> None:
        self.preset = preset
        self.parameters = [p for p in system.parameters() if p.requires_grad]
        self.learning_rate = torch.zeros((), device=system.device)
        self.is_capturable = system.device.type == "cuda"
        multipliers = {
            parameter: multiplier
            for module, multiplier in recipe.get_lr_multipliers(system).items()
            for parameter in module.parameters()
        }
        # One group for each multiplier and shape: their order indexes the stored state.
        matrices: dict[tuple[float, torch.Size], list[Tensor]] = defaultdict(list)
        adam_parameters = []
        for parameter in self.parameters:
            is_matrix = parameter.ndim in (2, 4) and min(parameter.shape[:2]) > 1
            if preset.optimizer == "soap" and is_matrix:
                matrices[multipliers.get(parameter, 1.0), parameter.shape].append(parameter)
            else:
                adam_parameters.append(parameter)
        groups = [
            {"params": parameters, "lr_multiplier": multiplier}
            for (multiplier, _), parameters in matrices.items()
        ]
        self.soap = (
            Soap(groups, self.learning_rate, capturable=self.is_capturable) if groups else None
        )
        self.adam = torch.optim.Adam(
            [{"params": adam_parameters}],
            self.learning_rate,
            fused=True,
            capturable=self.is_capturable,
        )
        for parameter in adam_parameters:  # allocated now, so that `load_state` can copy into it
            self.adam.state[parameter] = {
                "step": torch.zeros((), device=system.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def prepare_step(
        self, completed_steps: int, spent_fraction: float, lr_multiplier: float
    ) -> None:
        """Set the learning rate of the next step.

        Args:
            completed_steps: The stage's step count so far.
            spent_fraction: The fraction of the stage's budget that is spent.
            lr_multiplier: The stage's factor on the preset's learning rate.
        """
        if self.preset.schedule == "cosine":
            decay_factor = (1 + math.cos(math.pi * spent_fraction)) / 2
        else:
            decay_factor = min(1, (1 - spent_fraction) / DECAY_FRACTION)
        warmup_factor = min(1, (completed_steps + 1) / WARMUP_STEPS)
        peak_rate = self.preset.learning_rate * lr_multiplier
        self.learning_rate.fill_(peak_rate * decay_factor * warmup_factor)
        if self.soap and self.is_capturable:
            self.soap.refresh_bases_if_due(completed_steps)

    def apply_gradients(self) -> Tensor:
        """Clip, apply and clear the gradients, and return their norm before clipping."""
        norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        self.adam.step()
        if self.soap:
            self.soap.step()
        for parameter in self.parameters:
            parameter.grad = None
        return norm

    def get_state(self) -> dict[str, Tensor]:
        """Return the state tensors themselves, under their keys in resume.state."""
        soap_states = [
            {name: tensor for name, tensor in state.items() if name != "step"}
            for state in self._get_soap_states()
        ]
        return {
            f"optimiser.{index}.{name}": tensor
            for index, state in enumerate([*self.adam.state.values(), *soap_states])
            for name, tensor in state.items()
        }

    def load_state(self, tensors: Mapping[str, Tensor], completed_steps: int) -> None:
        """Restore an interrupted stage's state.

        Args:
            tensors: A stored result of `get_state`.
            completed_steps: The stage's step count when it was stored.
        """
        for name, tensor in self.get_state().items():
            tensor.copy_(tensors[name])
        for state in self._get_soap_states():
            state["step"].fill_(completed_steps)

    def _get_soap_states(self) -> list[dict[str, Tensor]]:
        return list(self.soap.state.values()) if self.soap else []
