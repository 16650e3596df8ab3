"""Writes an encoder for another library."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from sslkit.argument_types import check_argument_types
from sslkit.config.evaluation import build_evaluation_config
from sslkit.config.loader import BackboneLike, Overrides
from sslkit.data.sources import Data
from sslkit.errors import InputError
from sslkit.files import PathLike, resolve_output_path
from sslkit.pipeline.encoder_loading import build_encoder_references
from sslkit.pipeline.exporting import write_export


@check_argument_types
def export(
    encoder: PathLike | nn.Module,
    out: PathLike,
    *,
    format: str | None = None,
    data: Data | None = None,
    train: Data | None = None,
    test: Data | None = None,
    target: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    task: str | None = None,
    split: str | None = None,
    head: bool = True,
    backbone: BackboneLike | None = None,
    set: Overrides = (),
) -> Path:
    """Write a directory that timm, transformers or onnxruntime loads, after verifying its features.

    Args:
        encoder: A name that `load_encoder` takes, or a module.
        out: A new or empty directory.
        format: `timm` (the default), `transformers` or `onnx` (the default for your own backbone). An encoder of
            molecules has only its own format.
        data: Images to whose channels and intensity range an RGB encoder is fitted.
        train: Labelled data, for a score in the model card.
        test: Labelled test data for that score.
        target: The column or columns to predict. A name may end in `*`.
        group: The column or columns whose values must stay on one side of a split.
        task: `classification`, `multi-label`, `regression` or `segmentation`, where the labels leave it open.
        split: For molecules without `test`: `scaffold`, `scaffold-folds`, `scaffold-repeats` or `random`.
        head: Whether a predictor or a fine-tuned run keeps its head and class names.
        backbone: The architecture of a checkpoint file, or the import path or module of a run's own backbone.
        set: Changes to the encoder's `data.*` settings.

    Returns:
        The export directory.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    (reference,) = build_encoder_references([encoder], backbone)
    options = {"target": target, "group": group, "task": task, "split": split}
    provided = [name for name, value in ({"test": test} | options).items() if value is not None]
    if provided and train is None:
        raise InputError(f"--{provided[0]} needs --train.")
    directory = resolve_output_path(out, directory=True)
    evaluation_config = build_evaluation_config(
        options | {"probes": "linear", "curve": False}, set if train is not None else ()
    )
    write_export(reference, directory, format, data, train, test, evaluation_config, set, head)
    return directory
