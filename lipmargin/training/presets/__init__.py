"""Presets. The link `lipmargin/training/presets` makes this folder a part of the package."""
