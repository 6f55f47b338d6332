"""TLS and mutual TLS on every connection of the link."""

import ssl

import pytest
import trustme

from hana.errors import InvalidInput, Unavailable
from hana.service.addresses import SERVICE_NAMES
from hana_client import Client, Tls
from helpers import LinkUnderTest, find_free_ports, run_command


def create_tls_identity(directory, issuer, name, trusted_ca=None):
    directory.mkdir()
    certificate = issuer.issue_cert(name)
    (trusted_ca or issuer).cert_pem.write_to_path(directory / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    certificate.private_key_pem.write_to_path(directory / "key.pem")
    return Tls(directory / "ca.pem", directory / "cert.pem", directory / "key.pem")


@pytest.mark.parametrize("is_mutual", [False, True])
def test_every_service_enforces_tls(tmp_path, photo, monkeypatch, is_mutual):
    monkeypatch.setattr("hana_client.api.MAX_UNAVAILABLE_ATTEMPTS", 1)
    link_ca = trustme.CA()
    other_ca = trustme.CA()
    server_tls = create_tls_identity(tmp_path / "server", link_ca, "127.0.0.1")
    client_tls = create_tls_identity(tmp_path / "user", link_ca, "user")
    untrusted_cert_tls = create_tls_identity(tmp_path / "untrusted_cert", other_ca, "user", link_ca)
    wrong_ca_tls = create_tls_identity(tmp_path / "wrong_ca", link_ca, "user", other_ca)
    settings = {
        "tls_ca": server_tls.ca,
        "tls_cert": server_tls.cert,
        "tls_key": server_tls.key,
        "tls_mutual": is_mutual,
    }
    with LinkUnderTest(tmp_path, **settings) as link:
        link.start()
        with Client(link.get_address(), client_tls if is_mutual else Tls(client_tls.ca)) as client:
            assert client.send(photo[:32, :32]).psnr_db > 20 and all(client.get_health().values())
        wrong_name_tls = Tls(client_tls.ca, client_tls.cert, client_tls.key, "elsewhere")
        for service in SERVICE_NAMES:
            for rejected_tls in (
                Tls(),
                wrong_ca_tls,
                wrong_name_tls,
                *([Tls(client_tls.ca), untrusted_cert_tls] if is_mutual else []),
            ):
                with (
                    Client(link.get_address(service), rejected_tls) as client,
                    pytest.raises(Unavailable, match="TLS"),
                ):
                    client.get_health([""])
        flags = (
            "--tls-ca",
            client_tls.ca,
            "--tls-cert",
            client_tls.cert,
            "--tls-key",
            client_tls.key,
        )
        assert (
            run_command("hana-client", "health", "--server", link.get_address(), *flags).returncode
            == 0
        )
        context = ssl.create_default_context(cafile=client_tls.ca)
        context.load_cert_chain(client_tls.cert, client_tls.key)
        assert link.fetch_metric_samples("transmitter", context)


@pytest.mark.parametrize(
    "command", [["hana-channel"], ["hana-server", "up"], ["hana-server", "receiver"]]
)
def test_non_loopback_host_requires_tls_or_trusted_network(command):
    flags = ("--host", "0.0.0.0", "--port", find_free_ports(1)[0], "--metrics-port", 0)
    process = run_command(*command, *flags, env={"HANA_TRUSTED_NETWORK": "0"})
    assert process.returncode == 2 and "without TLS is refused" in process.stderr


def test_tls_rejects_invalid_or_incomplete_files(tmp_path):
    (tmp_path / "ca.pem").write_text("no")
    with pytest.raises(InvalidInput, match=r"ca\.pem"):
        Tls(tmp_path / "ca.pem")
    with pytest.raises(InvalidInput, match="together"):
        Tls(cert=tmp_path / "ca.pem")
