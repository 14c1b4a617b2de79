"""Branches, heads and the three pure steps: embed, adapt and score. No I/O."""
