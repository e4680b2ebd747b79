"""How closely the monitor follows the true product of norms, from the first step on."""

import jax
import numpy as np
from timing import Rows, alexnet

import lipmargin
from lipmargin.training.jobs import Job, JobBuilder

STEPS = 1000


def _errors(job: Job) -> np.ndarray:
    """The truth is the product of fresh lower ends, each within 0.02% of its upper end."""
    classifier, state, errors = job.step.classifier, job.step.init(job.scalars), []

    @jax.jit
    def log_truth(variables: dict) -> jax.Array:
        found = lipmargin.measure(classifier.apply_fn, variables, classifier.example, rtol=2e-4)
        return sum(jax.numpy.log(norms.spectral.lower) for norms in found.layers.values())

    for source, count in job.feed.sources(0, STEPS):
        for _ in range(count):
            truth = log_truth(state.variables)
            state, row = job.step.update(state, source, job.scalars)
            errors.append(float(row["log_lipschitz_estimate"] - truth))
    return np.abs(np.expm1(errors))


def run() -> Rows:
    for width, fields in [(32, {}), (32, {"seed": 1, "label_noise": 1.0}), (64, {"seed": 2})]:
        errors = _errors(JobBuilder().job(alexnet(width, **fields)))
        labels = "random" if "label_noise" in fields else "true"
        yield (
            f"AlexNet {width}, {labels} labels: error of the product of norms over {STEPS} steps",
            f"median {np.median(errors):.3%}, 95th percentile {np.quantile(errors, 0.95):.3%}, "
            f"worst {errors.max():.2%}",
        )
