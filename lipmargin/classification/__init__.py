"""Labelled data, and what a classifier's logits say about it example by example."""

from lipmargin.classification.arrays import as_argument, blocks, to_numpy
from lipmargin.classification.examples import Batch, Examples
from lipmargin.classification.labels import PADDING, read_labels
from lipmargin.classification.margin import (
    MARGIN_LIPSCHITZ,
    LogitShape,
    log_normalizer,
    margins,
    normalized_margins,
    ramp_loss,
)
from lipmargin.classification.radii import certified_accuracy, certified_radii
from lipmargin.classification.streaming import SAMPLE_SIZE, PerExample, Stream

__all__ = [
    "MARGIN_LIPSCHITZ",
    "PADDING",
    "SAMPLE_SIZE",
    "Batch",
    "Examples",
    "LogitShape",
    "PerExample",
    "Stream",
    "as_argument",
    "blocks",
    "certified_accuracy",
    "certified_radii",
    "log_normalizer",
    "margins",
    "normalized_margins",
    "ramp_loss",
    "read_labels",
    "to_numpy",
]
