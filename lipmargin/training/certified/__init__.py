"""What the preset `certified` is made of: fixed features of images, and training on a grid."""

from lipmargin.training.certified.grid import OnGrid

__all__ = ["OnGrid"]
