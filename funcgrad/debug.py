"""Looking at values while a transformed program runs."""

from funcgrad.transforms.printing import print_when_run as print

__all__ = ["print"]
