"""Compilation, batching, caches and files."""
