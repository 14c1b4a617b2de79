"""Few-shot image classification across domains, in JAX and Flax."""

__version__ = "0.1.0"
