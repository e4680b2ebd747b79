"""The parts of `study.py` that turn finished runs into figures and verdicts."""
