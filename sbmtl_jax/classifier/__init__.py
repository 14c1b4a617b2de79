"""Labelling a user's own images."""
