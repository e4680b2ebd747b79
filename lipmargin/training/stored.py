"""A stored run's weights: loading them, and analysing them again."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

import lipmargin
from lipmargin import files
from lipmargin.numerics import backend
from lipmargin.runs import folder_format
from lipmargin.training import checkpoints, folder, jobs, settings
from lipmargin.training import data as datasets
from lipmargin.training.classifier import Classifier, Model, classifier_for
from lipmargin.training.config import CODE_FIELDS, ConfigLike, copied, set_field
from lipmargin.training.evaluation import evaluate
from lipmargin.training.weights import Variables


def load_model(
    workdir: str | os.PathLike[str], model: Model | None = None, *, epoch: int | None = None
) -> tuple[Callable[[Variables, jax.Array], jax.Array], Variables]:
    """A run's model and weights.

    Args:
        workdir: the run's folder.
        model: the module, or the function for it, if the run trained one of your own. A run's
            folder holds no code.
        epoch: an epoch whose weights were kept: 0, the first fit and the last, or every
            evaluation's with `keep_weights="all"`. By default, the latest weights.

    Returns:
        `(apply_fn, variables)`. `apply_fn(variables, x)` gives the logits of preprocessed inputs,
        in inference mode.

    Raises:
        FileNotFoundError: `workdir` is not a run's folder, or has no such weights.
        ValueError: `model` is missing or does not fit the weights, or they are damaged.

    Example:
        ```python
        run = load_run("runs/first")
        apply_fn, variables = load_model(run.path, epoch=run.first_fit_epoch)
        ```
    """
    stored = _StoredRun(workdir)
    _, path = stored.find_weights(epoch)
    classifier = stored.classifier(stored.config({}, model))
    return classifier.apply_fn, checkpoints.read_variables(path, classifier.shapes)


def analyze_run(
    workdir: str | os.PathLike[str],
    model: Model | None = None,
    *,
    epoch: int | None = None,
    tight: bool = False,
    data: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    config: ConfigLike | None = None,
) -> tuple[lipmargin.Report, Path]:
    """Analyses a run's weights on its data, and saves the report in the run's `analyses/`.

    Args:
        workdir: the run's folder.
        model: as for `load_model`.
        epoch: as for `load_model`.
        tight: as for `analyze`.
        data: the run's arrays if they were your own, or their `.npz` file if it has moved.
        config: the config with the run's own model, in place of `model`. The values that the run
            recorded override its other fields.

    Returns:
        The report, and the file that holds it.

    Raises:
        FileNotFoundError: `workdir` is not a run's folder, or has no such weights.
        ValueError: the model or the data is not the run's.

    Example:
        ```python
        report, path = analyze_run("runs/first", tight=True)
        ```
    """
    stored = _StoredRun(workdir)
    step, path = stored.find_weights(epoch)
    epoch, rest = divmod(step, stored.info["steps_per_epoch"])
    target = folder_format.analysis_path(
        stored.path, epoch, tight=tight, step=step if rest else None
    )
    files.check_writable([target])

    run_config = stored.config(config or {}, model)
    classifier = stored.classifier(run_config)
    variables = checkpoints.read_variables(path, classifier.shapes)
    reference = stored.reference(classifier) if run_config.reference == "init" else None
    examples = stored.data(run_config, data)
    with backend.without_callers_mesh():
        report = evaluate(classifier, examples, variables, reference, tight=tight)
    target.parent.mkdir(exist_ok=True)
    with files.writing(target) as temporary:
        report.save(temporary)
    return report, target


class _StoredRun:
    """What a run's folder says about its model. Damaged logs do not keep the weights from use."""

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        self.path = files.local_path(workdir, "workdir")
        self.info = folder_format.read_info(self.path)
        self._settings = folder_format.read_json(self.path / "config.json")

    def find_weights(self, epoch: int | None) -> tuple[int, Path]:
        """The step and the folder of the weights after `epoch`, or of the latest."""
        per_epoch = self.info["steps_per_epoch"]
        kept = checkpoints.saved(self.path, "weights")
        by_step = checkpoints.saved(self.path, "checkpoints")
        by_step |= {number * per_epoch: path for number, path in kept.items()}
        if not by_step:
            raise FileNotFoundError(f"{self.path} has no checkpoint")
        if epoch is None:
            step = max(*by_step, self.info.get("saved", {}).get("step", 0))
        else:
            step = epoch * per_epoch
        if step not in by_step:
            wanted = "its latest weights" if epoch is None else f"the weights of epoch {epoch}"
            epochs = [str(step // per_epoch) for step in sorted(by_step) if step % per_epoch == 0]
            raise FileNotFoundError(
                f"{self.path} has not kept {wanted}; its kept epochs are:"
                f" {', '.join(epochs) or 'none'}. keep_weights=all keeps every evaluation's"
            )
        return step, by_step[step]

    def config(self, base: ConfigLike, model: Model | None) -> ConfigDict:
        """`base` with the run's recorded values. Of the user's code, only the model is needed."""
        config = copied(base)
        for name, value in self._settings.items():
            if name not in CODE_FIELDS and settings.describe(config).get(name) != value:
                set_field(config, name, tuple(value) if isinstance(value, list) else value)
        if model is not None:
            set_field(config, "model", model)
        elif not self.info["own_model"]:
            set_field(config, "model", self._settings["model"])
        elif isinstance(config.model, str):
            raise ValueError(
                f"{self.path} trained your own {self._settings['model']}; pass it as model=, or"
                " give its config file as --config"
            )
        return config

    def classifier(self, config: ConfigDict) -> Classifier:
        """The model of `config`, for the run's inputs and classes."""
        return classifier_for(config, tuple(self.info["input_shape"]), self.info["num_classes"])

    def reference(self, classifier: Classifier) -> Variables:
        """The run's initial variables. Format 1 kept them in its checkpoints alone."""
        if start := checkpoints.saved(self.path, "weights").get(0):
            return checkpoints.read_variables(start, classifier.shapes)
        checkpoint = checkpoints.latest(self.path)
        if checkpoint is None:
            raise FileNotFoundError(f"{self.path} has no checkpoint, which holds its reference")
        return checkpoints.read_reference(checkpoint, classifier.shapes)

    def data(
        self, config: ConfigDict, given: Mapping[str, Any] | str | os.PathLike[str] | None
    ) -> datasets.Dataset:
        """The examples that the run trained on, checked against its checksums."""
        if isinstance(given, str | os.PathLike):
            config.dataset, given = os.fspath(given), None
        if given is None and config.dataset == "own":
            raise ValueError(f"{self.path} trained on your own arrays; give them as data")
        data = datasets.load(config, given)
        checksums = jobs.data_checksums(data, config)
        stored = {name: self.info["data"][name] for name in checksums}
        if changes := folder.changed_inputs(stored, checksums):
            raise ValueError(f"{self.path} was trained on other examples: {', '.join(changes)}")
        return data
