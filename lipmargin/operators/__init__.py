"""Linear maps as products and adjoints, without their matrices."""
