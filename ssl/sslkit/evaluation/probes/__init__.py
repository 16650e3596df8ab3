"""Predictors fitted on frozen features."""
