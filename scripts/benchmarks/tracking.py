"""How closely the monitor follows the true product of norms, from the first step on."""

import jax
import numpy as np
from timing import Rows, alexnet

import lipmargin
from lipmargin.training.jobs import Job, JobBuilder

_STEPS = 600
_STEPS_BETWEEN_CHECKS = 4


def _errors(job: Job) -> np.ndarray:
    """The truth is the product of fresh lower ends, each within 0.02% of its upper end."""
    classifier, state, errors = job.step.classifier, job.step.init(job.scalars), []

    @jax.jit
    def true_norms(variables: dict) -> dict[str, jax.Array]:
        measured = lipmargin.measure(classifier.apply_fn, variables, classifier.example, rtol=2e-4)
        return {name: norms.spectral.lower for name, norms in measured.layers.items()}

    sources = (source for source, count in job.feed.sources(0, _STEPS) for _ in range(count))
    for step, source in enumerate(sources):
        variables = state.variables
        state, row = job.step.update(state, source, job.scalars)
        if step % _STEPS_BETWEEN_CHECKS == 0:
            truth = true_norms(variables)
            ratios = [float(row[f"spectral_norm/{name}"]) / float(truth[name]) for name in truth]
            errors.append(abs(np.prod(ratios) - 1))
    return np.array(errors)


def run() -> Rows:
    vit = alexnet(64, seed=3, optimizer="adam", learning_rate=1e-3)
    vit.model, vit.batch_size = "vit", 32
    configs = {
        "AlexNet 32": alexnet(32),
        "AlexNet 32, random labels": alexnet(32, seed=1, label_noise=1.0),
        "AlexNet 64": alexnet(64, seed=2),
        "ViT under Adam": vit,
    }
    for name, config in configs.items():
        errors = _errors(JobBuilder().job(config))
        yield (
            f"{name}: error of the product of norms, at {len(errors)} of {_STEPS} steps",
            f"median {np.median(errors):.3%}, 95th percentile {np.quantile(errors, 0.95):.3%}, "
            f"worst {errors.max():.2%}",
        )
