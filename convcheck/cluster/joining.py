"""Joining a cluster, or starting one here."""

import contextlib
import importlib.util
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from convcheck.errors import UsageError, brief

MOST_RETRIES = 3
_LOOPBACK = "127.0.0.1"
_SECONDS_TO_ANSWER = 10


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError('--cluster needs Ray. Run pip install ".[cluster]" in the convcheck checkout.')


@contextlib.contextmanager
def starting_here() -> Iterator[None]:
    """For starting a cluster that keeps to this machine, before Ray is first imported.

    Ray's API server asks the clouds' metadata services where it runs, even with usage statistics and the dashboard
    off. No option leaves it out, and tasks do not need it.
    """
    # The second makes it use the loopback address, on Linux too.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with mock.patch.dict(os.environ, settings), mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextlib.contextmanager
def joined(address: str) -> Iterator[Any]:
    """Gives the module `ray`. A connection that the caller had made already is used, and left open."""
    require_ray()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    host = _LOOPBACK if address == "local" else _reachable(address)
    options: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
    options |= {"_node_ip_address": _LOOPBACK} if host in (_LOOPBACK, "localhost") and "://" not in address else {}
    try:
        with starting_here() if address == "local" else contextlib.nullcontext():
            import ray

            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"cannot join the Ray cluster at {address}: {brief(error)}. Check it with ray status."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _reachable(address: str) -> str:
    """Ray itself would go on trying for minutes. Gives the host."""
    if address == "auto":
        return ""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it has no host and port")
        socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_ANSWER).close()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot reach the Ray cluster at {address} ({brief(error)}). Give HOST:PORT, or local."
        ) from error
    return parts.hostname
