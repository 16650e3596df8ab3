"""Decoding, intensity scaling, statistics and tiles."""
