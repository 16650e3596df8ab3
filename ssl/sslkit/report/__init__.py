"""Renders runs and scores as tables, images and an HTML page."""
