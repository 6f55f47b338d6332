"""The Shannon-Kotelnikov mappings, against their tabulated performance."""

import numpy as np
import pytest
import torch

from hana_models.phy.hybrid.sk_mapping import SK_MAPPINGS, SkMapper


@pytest.mark.parametrize(
    "sk_mapping", SK_MAPPINGS, ids=lambda mapping: str(mapping.design_noise_std)
)
@pytest.mark.parametrize("factor", [1, 10, 300])
def test_sk_mapping_predicts_its_error_variances(sk_mapping, factor):
    quantized, superposed, unit_noise = torch.randn(
        3, 40000, generator=torch.Generator().manual_seed(0)
    )
    noise = factor * sk_mapping.design_noise_std**2
    mapper = SkMapper([sk_mapping], np.array([len(quantized)]))
    sent = mapper.map_pairs(5 * quantized, superposed)
    demapped = mapper.demap_pairs(sent + unit_noise * noise**0.5, torch.full_like(sent, noise))
    errors = [
        (demapped.quantized_coefficients - 5 * quantized).square().mean(),
        (demapped.superposed_coefficients - superposed).square().mean(),
    ]
    assert np.allclose(
        errors, np.ravel(mapper.compute_error_variances(np.array([[noise]]))), rtol=0.08
    )
    assert np.allclose(
        errors,
        [demapped.quantized_error_variances.mean(), demapped.superposed_error_variances.mean()],
        rtol=0.2,
    )
    if factor == 1:
        assert np.allclose(
            errors, [sk_mapping.distortion_factor / 12, 1 - sk_mapping.recovered_fraction], rtol=0.1
        )
        added_power = float((sent - 5 * quantized).square().mean())
        assert added_power == pytest.approx(sk_mapping.power_overhead, rel=0.05)
