"""The forms of a few layers that suit a CPU. Each equals its plain form, to rounding."""
