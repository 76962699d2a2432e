"""Gradient clippers, for an optimizer's `clip=` or for use alone."""

from tfgradkit.clipping.adaptive import AdaptiveClip, AutoClip, ZClip
from tfgradkit.clipping.base import Clipper
from tfgradkit.clipping.fixed import ClipByGlobalNorm, ClipByNorm, ClipByValue

__all__ = [
    "AdaptiveClip",
    "AutoClip",
    "ClipByGlobalNorm",
    "ClipByNorm",
    "ClipByValue",
    "Clipper",
    "ZClip",
]
