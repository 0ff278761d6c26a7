"""Every use that this backend makes of torch's private API. tests/test_private_backends.py checks each one."""

from torch._dynamo.utils import counters


def compiled_graphs() -> int:
    """Count the graphs that `torch.compile` has compiled in this process."""
    return int(counters["stats"]["unique_graphs"])
