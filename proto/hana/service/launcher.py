"""Launching of the services as child processes, which never outlive their parent."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from hana.errors import HanaError
from hana.runtime import PRECISION_VARIABLE
from hana.service.addresses import LOOPBACK_HOST, SERVICE_NAMES, format_address, is_listening

SERVICE_COMMANDS = {
    "transmitter": ["hana_server", "transmitter"],
    "channel": ["hana_channel"],
    "receiver": ["hana_server", "receiver"],
    "private": ["hana_server", "up", "--private"],
}
STARTUP_TIMEOUT_S = 180
SHUTDOWN_TIMEOUT_S = 10
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
ServiceProcess = subprocess.Popen[bytes]


def start_service(
    service: str,
    environment: Mapping[str, str],
    stderr: IO[bytes] | None = None,
    flags: Sequence[str] = (),
) -> ServiceProcess:
    """Start one service as a child process.

    Args:
        service: A key of SERVICE_COMMANDS.
        environment: The HANA_* variables that configure it. Of this process's HANA_* variables, it
            inherits only HANA_PRECISION.
        stderr: The file for its log, or None to inherit stderr.
        flags: Additional command-line arguments.
    """
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith("HANA_") or key == PRECISION_VARIABLE
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", *SERVICE_COMMANDS[service], "--until-stdin-closes", *flags],
        env=inherited | dict(environment),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if service == "private" else subprocess.DEVNULL,
        stderr=stderr,
        # Deliver Ctrl-C only to the parent, which stops its children. One option per platform.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def stop_with_parent() -> None:
    """Raise SIGTERM in this process when stdin closes, as it does however the parent exits."""
    # On Windows, loading a library blocks for as long as another thread reads descriptor 0.
    pipe = os.dup(0)
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)

    def wait_for_eof() -> None:
        while os.read(pipe, 1):
            pass
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait_for_eof, daemon=True).start()


def stop_services(processes: Sequence[ServiceProcess]) -> None:
    """Stop services in order, so that calls in flight still reach the downstream services.

    Args:
        processes: The processes, upstream first. Each is killed after SHUTDOWN_TIMEOUT_S.
    """
    try:
        for process in processes:
            assert process.stdin
            process.stdin.close()  # on Windows, `terminate` would not let calls finish
            with suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_TIMEOUT_S)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def require_running(processes: Mapping[str, ServiceProcess]) -> None:
    """Raise HanaError if a service has exited.

    Args:
        processes: The processes by service name.
    """
    for service, process in processes.items():
        if process.poll() is not None:
            raise HanaError(f"the {service} stopped with exit status {process.returncode}")


@contextmanager
def launch_link(
    ports: Sequence[int],
    metrics_ports: Sequence[int] = (0, 0, 0),
    environment: Mapping[str, str] | None = None,
    stderr: IO[bytes] | None = None,
) -> Iterator[dict[str, ServiceProcess]]:
    """Run the three services as child processes for the duration of the block.

    Args:
        ports: The gRPC ports, in the order of SERVICE_NAMES.
        metrics_ports: The Prometheus ports in the same order, with 0 for none.
        environment: The HANA_* variables for all three services.
        stderr: The file for their logs, or None to inherit stderr.

    Yields:
        The processes by service name, once all are listening.
    """
    shared_environment = dict(environment or {})
    host = shared_environment.get("HANA_HOST", LOOPBACK_HOST).strip("[]")
    host = {"0.0.0.0": LOOPBACK_HOST, "::": "::1"}.get(host, host)
    for service, port in zip(SERVICE_NAMES[1:], ports[1:], strict=True):
        shared_environment[f"HANA_{service.upper()}"] = format_address(host, port)
    processes: dict[str, ServiceProcess] = {}
    try:
        for service, port, metrics_port in zip(SERVICE_NAMES, ports, metrics_ports, strict=True):
            if is_listening(host, port):
                raise HanaError(f"cannot start the {service}: port {port} is already in use")
            port_environment = {"HANA_PORT": str(port), "HANA_METRICS_PORT": str(metrics_port)}
            processes[service] = start_service(
                service, shared_environment | port_environment, stderr
            )
        deadline = time.monotonic() + STARTUP_TIMEOUT_S
        for port in ports:
            while not is_listening(host, port):
                require_running(processes)
                if time.monotonic() > deadline:
                    raise HanaError(f"the services did not start within {STARTUP_TIMEOUT_S} s")
                time.sleep(0.02)
        yield processes
    finally:
        stop_services(list(processes.values()))


@contextmanager
def launch_private_link(
    environment: Mapping[str, str], model_references: Sequence[str] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Run all three services in one child process, on free ports, for the duration of the block.

    Args:
        environment: The HANA_* variables that configure the services.
        model_references: Plugins and checkpoints to serve in addition to the registered models.

    Yields:
        The transmitter's address, and the served name of each of `model_references`.
    """
    flags = [f"--model-reference={reference}" for reference in model_references]
    with (
        tempfile.TemporaryFile() as log_file,
        start_service("private", environment, log_file, flags) as process,
    ):
        try:
            assert process.stdout
            if not (ready_line := process.stdout.readline()):
                status = process.wait()
                log_file.seek(0)
                last_lines = log_file.read().decode(errors="replace").splitlines()[-1:]
                reason = (
                    last_lines[0].removeprefix("hana-server: ")
                    if last_lines
                    else f"exit status {status}"
                )
                raise HanaError(f"the link did not start: {reason}")
            address, *names = json.loads(ready_line)
            yield address, names
        finally:
            process.kill()  # its only client has finished, so no call needs draining
