"""Fitted heads, their calibration and their files."""
