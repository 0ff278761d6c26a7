"""Measurements of how outputs differ, and the verdicts drawn from them."""
