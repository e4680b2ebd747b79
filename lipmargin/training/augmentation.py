"""Random changes to each training batch, made on the device from the step's own key."""

import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from lipmargin.training.config import check_signature

Augment = Callable[[jax.Array, jax.Array], jax.Array]  # (key, inputs) -> inputs


def crop(key: jax.Array, images: jax.Array) -> jax.Array:
    """Shifts each of (n, height, width, channels) by up to an eighth of its sides, filling with 0.

    At 32x32 this is the usual recipe: pad by 4 pixels, and cut out a random 32x32 window.
    """
    down, across = (max(1, side // 8) for side in images.shape[1:3])
    padded = jnp.pad(images, ((0, 0), (down, down), (across, across), (0, 0)))
    limits = jnp.array([[2 * down + 1, 2 * across + 1, 1]])
    corners = jax.random.randint(key, (len(images), 3), 0, limits)
    window = functools.partial(jax.lax.dynamic_slice, slice_sizes=images.shape[1:])
    return jax.vmap(window)(padded, corners)


def flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors each of (n, height, width, channels) from left to right, with a chance of a half."""
    mirrored = jax.random.bernoulli(key, shape=(len(images), 1, 1, 1))
    return jnp.where(mirrored, images[:, :, ::-1], images)


def crop_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """`crop`, and then `flip`."""
    crop_key, flip_key = jax.random.split(key)
    return flip(flip_key, crop(crop_key, images))


_BUILT_IN = {"crop": crop, "flip": flip, "crop_flip": crop_flip}


def augment_for(config: ConfigDict, batch_shape: tuple[int, ...]) -> Augment | None:
    """What `config.augment` stands for. A function with a parameter `config` is given it.

    Raises:
        ValueError: it does not fit batches of this shape.
    """
    augment = config.augment
    if augment == "none":
        return None
    if isinstance(augment, str):
        if len(batch_shape) != 4:
            raise ValueError(
                f"augment={augment} needs images, but each example has shape {batch_shape[1:]}"
            )
        return _BUILT_IN[augment]
    if callable(augment) and "config" in inspect.signature(augment).parameters:
        augment = functools.partial(augment, config=config)
    check_signature(augment, "augment", "key", "inputs")
    batch = jax.ShapeDtypeStruct(batch_shape, jnp.float32)
    result = jax.eval_shape(augment, jax.eval_shape(jax.random.key, 0), batch)
    if getattr(result, "shape", None) != batch_shape:
        raise ValueError(f"augment must return inputs of shape {batch_shape}; it returns {result}")
    return augment
