"""The loop that runs every check on every sample, and its checkpoint."""
