"""The `Report` on a run's weights, the same during training and afterwards."""

import lipmargin
from lipmargin.training.classifier import Classifier
from lipmargin.training.data import Dataset
from lipmargin.training.weights import Variables


def evaluate(
    classifier: Classifier, data: Dataset, variables: Variables, reference: Variables | None
) -> lipmargin.Report:
    """`analyze` on all training and test examples, as they are stored, without augmentation."""
    return lipmargin.analyze(
        classifier.apply_fn,
        variables,
        data.x_train,
        data.y_train,
        test=(data.x_test, data.y_test),
        reference=reference,
    )
