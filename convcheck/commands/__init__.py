"""The library's functions, one for each command."""
