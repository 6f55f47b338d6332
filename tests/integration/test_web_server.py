"""The web UI's server and the `hana-client web` command, without a browser."""

import json
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from subprocess import PIPE

import grpc
import httpx
import numpy as np
import pytest
import trustme

from hana.service.addresses import get_grpc_service_name
from hana_client import Client
from hana_client.web.middleware import MAX_CONCURRENT_UPLOADS
from hana_imaging.files import MAX_FILE_BYTES
from hana_imaging.read import read_picture
from helpers import BIN, SAMPLE, run_command
from web_ui_helpers import decode_pixels, encode_pixels, serve_web_ui


@pytest.fixture(scope="module")
def http(link):
    with (
        Client(link.get_address()) as client,
        serve_web_ui(
            client, hosts=["Stand.example"], connection_arguments=["--server", link.get_address()]
        ) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as http,
    ):
        yield http


@pytest.fixture(scope="module")
def crop(photo):
    return encode_pixels(photo[100:260, 200:424])


def post_image(http, data, **flags):
    flags = {"seed": 1} | {key.replace("_", "-"): value for key, value in flags.items()}
    return http.post("/api/send", params=flags, content=data)


def parse_response(response):
    assert response.status_code == 200, response.text
    length = int(response.headers["Facts-Length"])
    return json.loads(response.content[:length]), decode_pixels(response.content[length:])


def start_upload(url, length, path="/api/picture?name=a.png"):
    """Open a connection and send an upload's headers, but not its body."""
    connection = socket.create_connection((url.host, url.port), timeout=30)
    header = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}"
    connection.sendall(f"{header}\r\n\r\n".encode())
    return connection


def test_displayed_command_reproduces_the_image(http, crop, tmp_path):
    name = "-it's $(a) b.png"
    (tmp_path / name).write_bytes(crop)
    flags = {"snr": -2.5, "sigma_e": 0.2, "assume_snr": 4, "antennas": "8x4", "ratio": "1/24"}
    metadata, pixels = parse_response(
        post_image(http, crop, name=name, no_csi=1, seed=2**60 + 1, **flags)
    )
    process = run_command(
        *shlex.split(metadata["command"]), "-o", "out.png", "--json", cwd=tmp_path
    )
    assert np.array_equal(read_picture(tmp_path / "out.png"), pixels)
    assert json.loads(process.stdout)["psnr_db"] == metadata["psnr_db"]
    assert metadata["seed"] == str(2**60 + 1)


@pytest.mark.parametrize("flags", [{"snr": "500"}, {"ratio": "a lot"}, {"speed": "30"}])
def test_invalid_value_returns_the_cli_error_message(http, crop, flags):
    [(flag, value)] = flags.items()
    error_body = post_image(http, crop, **flags).json()
    assert error_body["kind"] == "setting"
    message = run_command("hana-client", "send", SAMPLE, f"--{flag}", value).stderr
    assert message.endswith(f": {error_body['message']}\n")


def test_aborted_request_cancels_its_rpc(crop):
    started = threading.Event()
    cancelled = threading.Event()

    def block_until_cancelled(request, context):
        context.add_callback(cancelled.set)
        started.set()
        cancelled.wait(20)

    handlers = {"Send": grpc.unary_unary_rpc_method_handler(block_until_cancelled)}
    handler = grpc.method_handlers_generic_handler(get_grpc_service_name("transmitter"), handlers)
    transmitter = grpc.server(ThreadPoolExecutor(1), [handler])
    port = transmitter.add_insecure_port("127.0.0.1:0")
    transmitter.start()
    try:
        with Client(f"127.0.0.1:{port}") as client, serve_web_ui(client) as url:
            with start_upload(httpx.URL(url), len(crop), "/api/send?seed=1") as connection:
                connection.sendall(crop)
                assert started.wait(20)
            assert cancelled.wait(5)
    finally:
        transmitter.stop(0)


def test_send_rejects_file_path_flags(http, crop, tmp_path):
    np.save(tmp_path / "h.npy", np.eye(16, dtype=complex))
    response = post_image(http, crop, matrices=tmp_path / "h.npy")
    assert response.json()["message"] == "the web UI has no setting 'matrices'"


def test_stream_gains_match_the_channel(http, crop, client):
    exact = parse_response(post_image(http, crop, snr=30))[0]["streams"]
    h_true = client.send(crop, seed=1, trace=True).trace["h_true"]
    singular_values_db = 20 * np.log10(np.linalg.svdvals(h_true))
    assert exact["true_db"] == pytest.approx(singular_values_db, abs=0.06)
    assert exact["estimated_db"] == pytest.approx(singular_values_db, abs=0.06)
    assert len(exact["symbols"]) == 16
    # A very noisy estimate overestimates the gain of its strongest stream.
    noisy = parse_response(post_image(http, crop, sigma_e=1))[0]["streams"]
    assert noisy["estimated_db"][0] > singular_values_db[0] > noisy["true_db"][0]
    open_loop = parse_response(post_image(http, crop, no_csi=1))[0]["streams"]
    assert (open_loop["true_db"], open_loop["estimated_db"]) == (
        pytest.approx(singular_values_db, abs=0.06),
        [],
    )


def test_check_returns_the_same_errors_as_send(http, crop):
    candidates = [{}, {"model": "hana", "ratio": "1/192"}, {"model": "nothing"}, {"snr": "500"}]
    candidates += [{"pilots": "0", "no-csi": "1"}]
    body = [candidate | {"seed": "1"} for candidate in candidates]
    errors = http.post("/api/check?width=224&height=160", json=body).json()
    assert errors[0] is None
    assert errors[1:] == [
        post_image(http, crop, **candidate).json() for candidate in candidates[1:]
    ]


@pytest.mark.parametrize("body", [b"", b"3", b"[3]", b"[" * 100_000])
def test_check_rejects_malformed_body(http, body):
    assert http.post("/api/check?width=9&height=9", content=body).status_code == 400


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:8080", "Origin": "http://[::1]:8080"}, 200),
        ({"Host": "stand.example", "Origin": "https://stand.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "[::1"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_host_or_origin_is_rejected(http, crop, headers, status):
    assert http.get("/", headers=headers).status_code == status
    assert http.post("/api/picture", content=crop, headers=headers).status_code == status


def test_oversized_upload_is_rejected_before_reading(http):
    message = http.get("/api/about").json()["file_refusal"]
    with start_upload(http.base_url, MAX_FILE_BYTES + 1) as connection:
        assert connection.makefile().readline().startswith("HTTP/1.1 413")
    chunks = (bytes(1 << 20) for _ in range((MAX_FILE_BYTES >> 20) + 1))  # no Content-Length
    response = http.post("/api/picture?name=a.png", content=chunks)
    assert response.json()["message"] == f"a.png: {message}"


def test_uploads_are_limited_and_idle_ones_time_out(http, crop, monkeypatch):
    monkeypatch.setattr("hana_client.web.middleware.IDLE_TIMEOUT_S", 1.5)
    with ExitStack() as stack:
        for _ in range(MAX_CONCURRENT_UPLOADS):
            stack.enter_context(start_upload(http.base_url, 1000))
        assert http.get("/").status_code == 200
        with pytest.raises(httpx.ReadTimeout):
            http.post("/api/picture", content=crop, timeout=0.3)
        assert http.post("/api/picture", content=crop).status_code == 200


@contextmanager
def start_web_command(*arguments):
    """Run `hana-client web` on a free port, and yield the process and the URL that it prints."""
    arguments = [BIN / "hana-client", "web", "--port", "0", *arguments]
    with subprocess.Popen(arguments, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            yield process, re.search(r"https?://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def test_web_command_serves_until_sigterm(link):
    with start_web_command("--server", link.get_address()) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        assert "hana-plus" in httpx.get(f"{url}api/link", trust_env=False).json()["systems"]
        port = httpx.URL(url).port
        with start_upload(httpx.URL(url), 1000) as pending_upload:
            second_process = run_command(
                "hana-client", "web", "--port", port, "--server", link.get_address()
            )
            assert (
                f"cannot listen on 127.0.0.1:{port}: address already in use"
                in second_process.stderr
            )
            process.send_signal(signal.SIGTERM)
            assert pending_upload.makefile().readline().startswith("HTTP/1.1 503")
        assert process.wait(30) == 0
        assert "Traceback" not in process.stderr.read()


def test_web_command_serves_https(link, tmp_path):
    authority = trustme.CA()
    context = ssl.create_default_context()
    authority.configure_trust(context)
    pem = tmp_path / "page.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with start_web_command("--server", link.get_address(), "--tls-cert", pem, "--tls-key", pem) as (
        _,
        url,
    ):
        assert url.startswith("https://")
        assert httpx.get(url, verify=context, trust_env=False).status_code == 200


def test_non_loopback_host_requires_tls_or_trusted_network():
    process = run_command("hana-client", "web", "--host", "0.0.0.0", "--port", 0)
    assert process.returncode == 2
    assert "--trusted-network" in process.stderr


def test_web_command_does_not_import_torch():
    code = "import sys, hana_client.commands.web; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
