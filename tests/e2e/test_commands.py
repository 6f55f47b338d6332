"""Behaviour shared by all commands: environment variables, imports and signal handling."""

import os
import subprocess
import sys

import pytest

from hana.cli.service_flags import EnvironmentParser, add_service_flags
from hana.service.addresses import is_listening
from hana_channel.cli import main as run_channel
from hana_client.cli import main as run_client
from hana_models.cli import main as run_models
from hana_server.cli import main as run_server
from helpers import find_free_ports, run_command, wait_until


def parse_receiver_flags(*arguments):
    parser = EnvironmentParser()
    add_service_flags(parser, "receiver", "")
    return parser.parse_args(arguments)


def test_flag_overrides_variable_and_empty_variable_is_unset(monkeypatch):
    for name, value in {"MAX_QUEUE": "7", "THREADS": "", "TRUSTED_NETWORK": "yes"}.items():
        monkeypatch.setenv(f"HANA_{name}", value)
    monkeypatch.setenv("HANA_HOST", "[::1]")
    args = parse_receiver_flags()
    assert (args.max_queue, args.threads, args.trusted_network) == (7, None, True)
    assert args.host == "[::1]" and args.log_level == "INFO"
    args = parse_receiver_flags("--max-queue", "9", "--trusted-network", "0")
    assert (args.max_queue, args.trusted_network) == (9, False)


def test_invalid_variable_is_usage_error(monkeypatch, capsys):
    monkeypatch.setenv("HANA_DEVICE", "tpu")
    with pytest.raises(SystemExit, match="2"):
        parse_receiver_flags()
    assert "must be auto, cpu or cuda" in capsys.readouterr().err


@pytest.mark.parametrize("main", [run_client, run_models, run_server, run_channel])
def test_every_command_rejects_invalid_precision(main, monkeypatch, capsys):
    port = str(find_free_ports(1)[0])
    listen_flags = ["--port", port, "--metrics-port", "0"]
    arguments = {run_client: ["health", "--server", f"127.0.0.1:{port}"], run_models: ["list"]}
    monkeypatch.setenv("HANA_PRECISION", "float16")
    assert main(arguments.get(main, ["receiver"] * (main is run_server) + listen_flags)) == 2
    assert "HANA_PRECISION must be auto or float32" in capsys.readouterr().err


def test_help_and_client_library_avoid_slow_imports():
    script = """if True:
        import sys, hana_client.api
        library = {"torch", "configargparse"} & set(sys.modules)
        print(library, [name for name in sys.modules if name.startswith("hana.cli.")])
    """
    assert run_command("python", "-c", script).stdout == "set() []\n"
    imports = run_command(
        "python", "-X", "importtime", "-m", "hana_client", "send", "--help"
    ).stderr
    assert not {"numpy", "grpc", "PIL", "tenacity"} & set(imports.split())


def test_service_starts_and_stops_without_add_signal_handler():
    script = """if True:
        import asyncio, sys, hana_channel.cli
        del asyncio.SelectorEventLoop.add_signal_handler
        hana_channel.cli.main(sys.argv[1:])
    """
    port, receiver_port = find_free_ports(2)
    flags = (
        f"--port {port} --metrics-port 0 --receiver 127.0.0.1:{receiver_port} --until-stdin-closes"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, *flags.split()],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={key: value for key, value in os.environ.items() if not key.startswith("HANA_")},
    ) as service:
        wait_until(lambda: service.poll() is not None or is_listening("127.0.0.1", port))
        _, log = service.communicate(timeout=60)
    assert service.returncode == 0 and b'"stopped"' in log
