"""Experts in host memory, behind a cache on the GPU."""

from .cached import CachedExperts

__all__ = ["CachedExperts"]
