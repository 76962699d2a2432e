"""Gradient clippers, for an optimizer's `clip=` or for use alone."""

from tfgradkit.clipping.adaptive import AdaptiveClip, AutoClip, ZClip
from tfgradkit.clipping.base import Clipper
from tfgradkit.clipping.fixed import ClipByGlobalNorm, ClipByNorm, ClipByValue
from tfgradkit.clipping.spikes import AdaGC, SkipSpikes

__all__ = [
    "AdaGC",
    "AdaptiveClip",
    "AutoClip",
    "ClipByGlobalNorm",
    "ClipByNorm",
    "ClipByValue",
    "Clipper",
    "SkipSpikes",
    "ZClip",
]
