"""From a SPEC to a running build: the passes before a backend, offloading, and the files that `convert` writes."""
