"""Arithmetic that stays in range, many arrays in few, and all that depends on the backend."""
