"""Classifiers that keep learning without forgetting."""
