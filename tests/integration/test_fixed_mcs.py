"""A fixed modulation and coding scheme (MCS) in the library, the commands and the services."""

import json

import pytest
import torch

import hana_models
from hana.errors import InvalidInput
from hana.settings import MODULATION_BITS, CodecSettings
from hana_channel import Channel
from hana_imaging.read import read_picture
from hana_imaging.reporting.series import normalize_row
from hana_imaging.write import write_image
from hana_models.cli import main
from hana_models.data.images import convert_to_float
from hana_models.systems.digital.planning import plan_frame

MCS = {"modulation": "16qam", "code_rate": 1 / 2}


@pytest.fixture(scope="module")
def pixels(photo):
    return photo[100:164, 200:264].copy()


@pytest.fixture(scope="module")
def images(pixels):
    return convert_to_float(torch.from_numpy(pixels)[None])


def test_psnr_is_a_staircase_over_the_snr(images):
    rows = hana_models.evaluate(
        "hevc-ldpc",
        images,
        modulation=["qpsk", "16qam"],
        code_rate=1 / 2,
        **{"fading": "awgn", "n_tx": 1, "n_rx": 1, "sigma_e2": 0, "snr_db": [-1, 4, 9, 30]},
        ratio=1 / 12,
        metrics=[],
    )
    assert {row["code_rate"] for row in rows} == {0.5}
    assert normalize_row(rows[0])["code_rate"] == "1/2"
    assert [row["modulation"] for row in rows] == ["qpsk"] * 4 + ["16qam"] * 4
    assert [row["outage_rate"] for row in rows] == [1, 0, 0, 0, 1, 1, 0, 0]
    scores = [row["psnr_db"] for row in rows]
    assert scores[1] == scores[2] == scores[3] < scores[6] == scores[7]


@pytest.mark.parametrize("modulation", MODULATION_BITS)
@pytest.mark.parametrize("code_rate", [0.01, 1 / 3, 0.93])
def test_payload_has_the_nominal_size_and_decodes(codecs, modulation, code_rate):
    plan = codecs["avif-ldpc"].plan(
        128, 128, 2, 2, 1 / 12, 0, modulation=modulation, code_rate=code_rate
    )
    frame = plan_frame(Channel.draw([0], 10, n_tx=2, n_rx=2).csi, plan.layout)
    symbol_count = 2 * (plan.layout.columns - 1)  # one column cancels DC
    nominal_bytes = symbol_count * MODULATION_BITS[modulation] * code_rate / 8
    assert nominal_bytes - 6 <= frame.payload_capacity_bytes <= nominal_bytes - 2
    block = frame.stages[0].transport_block
    assert block.decode_payload(9 - 18.0 * block.encode_payload(b"data")).startswith(b"data\0")


@pytest.mark.parametrize("model", ["hana-plus", "avif-bound"])
def test_other_systems_reject_an_mcs(images, model):
    with pytest.raises(InvalidInput, match=f"{model}: .* apply only to a digital link"):
        hana_models.evaluate(model, images, **MCS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modulation": "16qam"}, "both or neither"),
        ({"code_rate": 0.5}, "both or neither"),
        (MCS | {"modulation": "8psk"}, "one of qpsk, 16qam"),
        (MCS | {"code_rate": 1}, "between"),
    ],
)
def test_invalid_mcs_is_rejected(settings, message):
    with pytest.raises(InvalidInput, match=message):
        CodecSettings(**settings)


def test_services_and_recordings_agree(client, pixels, tmp_path, monkeypatch, capsys):
    result = client.send(pixels, model="hevc-ldpc", snr_db=20, seed=1, **MCS)
    assert (result.modulation, result.code_rate, result.outage) == ("16qam", 0.5, False)
    with pytest.raises(InvalidInput, match="only to a digital link"):
        client.send(pixels, **MCS)
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "in.png", pixels)
    flags = "--model hevc-ldpc --snr 20 --seed 1 --modulation 16qam --code-rate 1/2"
    assert main(f"encode in.png -o tx.sigmf-meta --received rx.sigmf-meta {flags}".split()) == 0
    capsys.readouterr()
    assert main(["decode", "rx.sigmf-meta", "-o", "out.png", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= MCS.items()
    assert (read_picture(tmp_path / "out.png") == result.pixels).all()
