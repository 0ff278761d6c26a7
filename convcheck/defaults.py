"""Defaults that the command line shows before the library is imported."""

TIMEOUT = 600.0
"""Seconds for one build, or for one run of one sample."""

LOCATE_TIME = 300.0
"""Seconds for finding the culprits of one check."""
OUT = "convcheck-out"
CONFIG = "convcheck.toml"
"""The command line reads it from the current folder, if it is there."""
