"""Default values, which `--help` shows without importing the library."""

TIMEOUT = 600.0
"""The seconds allowed for one build, or for one run of one sample."""
LOCATE_TIME = 300.0
"""The seconds allowed for finding the culprits of one check."""
SAMPLES = 8
"""The number of samples to generate."""
OUT = "convcheck-out"
CONFIG = "convcheck.toml"
"""The config file that the command line reads from the current folder, if it is there."""

WARMUP = 5
"""The number of runs before `bench` starts timing."""
REPEATS = 20
MIN_TIME = 1.0
