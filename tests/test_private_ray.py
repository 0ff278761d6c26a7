"""The parts of Ray's private API that keep a local cluster on this machine, checked without starting one."""

import subprocess
import sys

import pytest

# Each runs in a process of its own, since Ray must first be imported inside `starting_here`.
CHECKS = {
    "API_SERVER_STARTER": """
starter = pkgutil.resolve_name(joining.API_SERVER_STARTER)
node_class = pkgutil.resolve_name(joining.API_SERVER_STARTER.rpartition(".")[0])
assert f"self.{starter.__name__}(" in inspect.getsource(node_class.start_head_processes)
""",
    "NODE_ADDRESS_ARGUMENT": """
import ray
assert f'"{joining.NODE_ADDRESS_ARGUMENT}"' in inspect.getsource(ray.init)
""",
    "MULTI_NODE_VARIABLE": """
with joining.starting_here():
    from ray._private import ray_constants
assert not ray_constants.ENABLE_RAY_CLUSTER
""",
}


@pytest.mark.parametrize("name", CHECKS)
def test_ray_still_has_it(name):
    script = f"import inspect, pkgutil\nfrom convcheck.cluster import joining\n{CHECKS[name]}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"Ray has changed. Update {name} in convcheck/cluster/joining.py.\n{result.stderr}"
