"""Frontends: each recognises a kind of model, runs it in its framework, and translates it."""
