"""Joining a cluster, or starting one here."""

import contextlib
import importlib.util
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from convcheck.errors import UsageError, brief

MOST_RETRIES = 3
_LOOPBACK = "127.0.0.1"
_SECONDS_TO_ANSWER = 10


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError('--cluster needs Ray. Run pip install ".[cluster]" in the convcheck checkout.')


@contextlib.contextmanager
def joined(address: str) -> Iterator[Any]:
    """Gives the module `ray`. A connection that the caller had made already is used, and left open."""
    require_ray()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    if ray.is_initialized():
        yield ray
        return
    host = _LOOPBACK if address == "local" else _reachable(address)
    options: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
    options |= {"_node_ip_address": _LOOPBACK} if host in (_LOOPBACK, "localhost") and "://" not in address else {}
    try:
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
