"""Plug-ins, the worker processes that hold them, and the loop that feeds them samples."""
