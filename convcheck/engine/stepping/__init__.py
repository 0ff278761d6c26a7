"""Judging the calls after the first, for a model that keeps state."""
