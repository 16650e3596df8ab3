"""Scores a frozen encoder on labelled images or molecules."""

from collections.abc import Sequence
from json import dumps

from torch import nn

from sslkit.argument_types import check_argument_types
from sslkit.config.evaluation import build_evaluation_config
from sslkit.config.loader import BackboneLike, Overrides
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.evaluation.scores import Json
from sslkit.files import PathLike, resolve_new_directory, resolve_output_path, write_text
from sslkit.pipeline.encoder_loading import build_encoder_references, load_initial_encoder
from sslkit.pipeline.scoring import score_encoder


@check_argument_types
@translate_runtime_errors()
def probe(
    encoder: PathLike | nn.Module,
    train: Data,
    test: Data | None = None,
    *,
    target: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    task: str | None = None,
    split: str | None = None,
    log: bool = False,
    probes: str | Sequence[str] | None = None,
    features: str = "pooled",
    blocks: int = 1,
    ignore: int | str | Sequence[int | str] | None = None,
    json: PathLike | None = None,
    save: PathLike | None = None,
    baseline: bool = True,
    curve: bool = True,
    backbone: BackboneLike | None = None,
    set: Overrides = (),
) -> Json:
    """Score a frozen encoder on labelled data, beside its baselines, and print the result.

    Args:
        encoder: A name that `load_encoder` takes, or a module.
        train: Class directories, data with label columns, or a directory of `images/` and `masks/`.
        test: Labelled test data. Without it, `train` is cross-validated, or for molecules split by scaffold.
        target: The column or columns to predict. A name may end in `*`.
        group: The column or columns whose values must stay on one side of a split.
        task: `classification`, `multi-label`, `regression` or `segmentation`, where the labels leave it open.
        split: For molecules without `test`: `scaffold`, `scaffold-folds`, `scaffold-repeats` or `random`.
        log: Whether quantities are fitted and scored as their log10.
        probes: The probes to fit. The default is `linear` and `knn`, or for molecules with `save`, `auto`.
        features: `pooled`, `class`, `patches` or `class+patches`.
        blocks: The number of last blocks whose features are joined.
        ignore: Mask values that mean unlabelled.
        json: A file to write the result to.
        save: A new directory for a predictor: the encoder and the first probe, fitted on all of `train`.
        baseline: Whether to score the untrained backbone, any starting encoder and any fingerprints too.
        curve: Whether to score with 1, 5, 10 and 100 labels per class too.
        backbone: The architecture of a checkpoint file, or the import path or module of a run's own backbone.
        set: Changes to the encoder's `data.*` settings, and `sgd.*` and `unet.*` settings.

    Returns:
        The scores and their intervals, as `json` receives them.

    Raises:
        InputError: If a path, setting or file cannot be used.
        Stopped: If the SGD probe is stopped, after it has saved.
    """
    (reference,) = build_encoder_references([encoder], backbone)
    path = None if json is None else resolve_output_path(json, directory=False)
    directory = None if save is None else resolve_new_directory(save)
    options = {"target": target, "group": group, "task": task, "probes": probes, "ignore": ignore, "curve": curve}
    evaluation_config = build_evaluation_config(
        options | {"features": features, "blocks": blocks, "split": split, "log": log}, set
    )
    initial = load_initial_encoder(reference) if baseline else None
    result = score_encoder(reference, initial, train, test, evaluation_config, baseline, path, directory)
    if path:
        get_distributed_context().run_and_broadcast(lambda: write_text(path, dumps(result, indent=2) + "\n"))
    return result
