"""The preset `certified`: its features, its grid, and a whole run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lipmargin
from lipmargin.training import data, load_config, load_model, train_and_evaluate
from lipmargin.training.certified import OnGrid, filters, strokes, textures
from lipmargin.training.models.certified import Certified


def test_a_run_saves_the_weights_that_it_certifies(tmp_path):
    config = load_config("certified")
    config.dataset, config.batch_size, config.epochs = "digits", 64, 30
    run = train_and_evaluate(config, tmp_path)
    row, digits = run.evaluation(), data.load(config)
    assert row["test_error"] < row["rounding_bound"] < 0.6
    # One number of preprocessing, and the allowance for the features' development.
    assert run.report().rounding_bound.parts["(fitted)"] == pytest.approx((64 + 64) * np.log(2))

    apply_fn, variables = load_model(tmp_path)
    steps = np.asarray(variables["params"]["edges"]) / config.grid_step
    np.testing.assert_array_equal(steps, np.round(steps))
    assert 0 < np.count_nonzero(steps) < 0.05 * steps.size
    errors = lipmargin.margins(jax.jit(apply_fn)(variables, digits.x_train), digits.y_train) <= 0
    assert row["rounding_bound/margin_loss"] == pytest.approx(float(errors.mean()))


def test_the_model_sees_smooth_weights_first_and_the_saved_ones_last():
    grid, key = OnGrid(step=0.5, penalty=3.0), jax.random.key(0)
    weights = jnp.array([-0.6, 0.1, 0.2, 0.4, 1.3])
    trainable = grid.init(weights)
    first, no_penalty = grid.training(trainable, key, jnp.float32(0), 100)
    last, penalty = grid.training(trainable, key, jnp.float32(0.999), 100)
    np.testing.assert_allclose(first, weights, atol=1e-6)
    np.testing.assert_allclose(last, [-0.5, 0, 0, 0.5, 1.5], atol=1e-6)
    np.testing.assert_allclose(last, grid.final(trainable), atol=1e-6)
    assert no_penalty == 0
    assert float(penalty) == pytest.approx(0.03 * float(lipmargin.code_length(weights, 0.5)))
    slopes = jax.grad(lambda t: grid.training(t, key, jnp.float32(0.999), 100)[0].sum())(trainable)
    assert slopes.tolist() == [0.5] * 5


@pytest.mark.parametrize("settings", [(0.0, 1.0), (np.nan, 1.0), (0.5, -1.0)])
def test_a_grid_that_makes_no_sense_is_refused(settings):
    with pytest.raises(ValueError, match="step above 0"):
        OnGrid(*settings)


def test_a_slanted_bar_is_set_upright():
    places = np.float32(strokes.constants(1)["places"])
    bar = np.maximum(2 - np.abs(places[None, :] - 0.4 * places[:, None]), 0)
    upright, blank = np.asarray(strokes._upright(jnp.stack([bar, 0 * bar]), jnp.asarray(places)))
    assert np.abs(upright @ places / upright.sum(axis=1)).max() < 0.1
    assert not blank.any()


def test_a_mirror_flips_the_lopsided_features_and_keeps_the_others():
    model, x = Certified(10), textures._dead_leaves(3, 128)
    fixed = jax.jit(model.init)(jax.random.key(0), x[:1])["fixed"]["front"]
    features = jax.jit(textures.features)
    plain, mirrored = (np.asarray(features(fixed, images)) for images in (x, x[:, :, ::-1]))
    # Strided filters sample a mirrored image one pixel aside, so the match is not exact.
    agreement = np.array(
        [np.corrcoef(a, b)[0, 1] for a, b in zip(plain.T, mirrored.T, strict=True)]
    )
    lopsided = textures.groups()["lopsided"]
    assert agreement[:-lopsided].min() > 0 > agreement[-lopsided:].max()
    assert np.median(plain.std(axis=0)) == pytest.approx(0.2, rel=0.15)


def test_resampling_keeps_a_flat_image_flat_at_any_size():
    for before, after in (8, 28), (28, 28), (100, 32), (1, 32):
        np.testing.assert_allclose(np.ones(before) @ filters.resampling(before, after), 1)
