"""Finds, decodes and orders samples."""
