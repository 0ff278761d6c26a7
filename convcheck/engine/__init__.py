"""The second step of a command: run every check on every sample, and give each its verdict."""
