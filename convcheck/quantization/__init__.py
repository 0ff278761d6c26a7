"""Telling a quantized model's rounding from bad calibration and from a bug."""
