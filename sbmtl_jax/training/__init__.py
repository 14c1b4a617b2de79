"""The training stages and their loop."""
