"""Timers, kernel profiles and CPU performance counters."""
