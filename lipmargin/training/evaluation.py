"""The `Report` on a run's weights, the same during training and afterwards."""

import lipmargin
from lipmargin.training.classifier import Classifier
from lipmargin.training.data import Dataset
from lipmargin.training.weights import Variables


def evaluate(
    classifier: Classifier,
    data: Dataset,
    variables: Variables,
    reference: Variables | None,
    *,
    tight: bool = False,
    rounding: bool = True,
) -> lipmargin.Report:
    """`analyze` on all training and test examples, as they are stored, without augmentation.

    Norms and margins are those of the model on its preprocessed inputs. The bounds also pay for
    the numbers that preprocessing fitted, and for the model's `search_bits` if it has any. Radii
    are in the data's own units.
    """
    return lipmargin.analyze(
        classifier.apply_fn,
        variables,
        data.x_train,
        data.y_train,
        test=(data.x_test, data.y_test),
        reference=reference,
        tight=tight,
        rounding=rounding,
        fitted_bits=data.fitted_bits + getattr(classifier.module, "search_bits", 0),
        input_scale=data.input_scale,
    )
