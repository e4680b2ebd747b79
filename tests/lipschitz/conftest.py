import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests compile many tiny models, and run each for milliseconds."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
