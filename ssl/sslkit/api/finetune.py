"""Trains a whole encoder on labels, and scores it."""

from collections.abc import Sequence

from sslkit.argument_types import check_argument_types
from sslkit.config.evaluation import build_evaluation_config
from sslkit.config.loader import BackboneLike, Overrides, load_user_config
from sslkit.console import logger
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.evaluation.scores import Json
from sslkit.files import PathLike, resolve_output_path
from sslkit.pipeline.finetuning import (
    get_init_setting,
    list_member_runs,
    prepare_finetuning,
    run_ensemble,
    run_finetuning,
)
from sslkit.report.score_tables import format_probe_result


@check_argument_types
@translate_runtime_errors()
def finetune(
    encoder: PathLike,
    train: Data,
    test: Data | None = None,
    *,
    out: PathLike,
    target: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    task: str | None = None,
    split: str | None = None,
    ignore: int | str | Sequence[int | str] | None = None,
    log: bool = False,
    all_labels: bool = False,
    ensemble: int = 1,
    baseline: bool = True,
    recipe: PathLike = "finetune",
    backbone: BackboneLike | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    duration: str | float | None = None,
    seed: int | None = None,
    wandb: str | None = None,
    tensorboard: bool | None = None,
    set: Overrides = (),
) -> Json:
    """Train a whole encoder and a new head on labels. Calling it again resumes the run, or scores another `test`.

    Args:
        encoder: A name that `load_encoder` takes, or `"scratch"` for random weights.
        train: Labelled data, as for `probe`.
        test: Labelled test data. Without it, a part of `train` is held out.
        out: The run directory.
        target: The column or columns to predict. A name may end in `*`.
        group: The column or columns whose values must stay on one side of a split.
        task: `classification`, `multi-label`, `regression` or `segmentation`, where the labels leave it open.
        split: For molecules without `test`: `scaffold`, `scaffold-folds`, `scaffold-repeats` or `random`.
        ignore: Mask values that mean unlabelled.
        log: Whether quantities are fitted and scored as their log10.
        all_labels: Whether to train on all of `train`. Nothing is then scored or calibrated.
        ensemble: For molecules: the number of models to train and average, each for the whole length.
        baseline: For molecules: whether to score the random forest too.
        recipe: A shipped recipe's name or a YAML file.
        backbone: A timm model name, `package.module:factory`, a factory or a module. For molecules, `gin`, `gcn`,
            `dmpnn` or `graph-transformer`.
        image_size: The encoder's input size in pixels.
        batch_size: The global batch size, over all processes.
        epochs: The run's length in passes over the data. Give at most one of `epochs`, `steps` and `duration`.
        steps: The run's length in steps.
        duration: The run's length in training time, such as `"10m"`, or in seconds.
        seed: Determines the initial weights, the sample order and the views.
        wandb: A wandb project to log to.
        tensorboard: Whether to write TensorBoard event files to the run directory.
        set: Any other settings, as `{"optimizer.lr": 1e-3}` or `["optimizer.lr=1e-3"]`.

    Returns:
        The test scores, in `probe`'s format. With `all_labels`, it is empty.

    Raises:
        InputError: If a path, setting or file cannot be used.
        Stopped: After saving, on Ctrl-C, SIGTERM or SIGUSR1, or when the data storage is unavailable.
        TrainingError: If the loss is not finite, the encoder collapses, or a device or the disk fails.
    """
    context = get_distributed_context()
    directory = resolve_output_path(out, directory=True)
    options = {"backbone": backbone, "image_size": image_size, "batch_size": batch_size, "seed": seed}
    options |= {"wandb": wandb, "tensorboard": tensorboard}
    lengths = {"epochs": epochs, "steps": steps, "duration": duration}
    user_config = load_user_config(recipe, options | lengths | {"init": get_init_setting(encoder)}, set)
    labels = {"target": target, "group": group, "task": task, "split": split, "ignore": ignore, "log": log}
    runs = list_member_runs(directory, ensemble, user_config, train)
    data = prepare_finetuning(user_config, train, test, build_evaluation_config(labels), all_labels, runs[0], context)
    if ensemble > 1:
        result = run_ensemble(directory, runs, data, baseline, context)
    else:
        result = run_finetuning(runs[0], data, baseline, context)
    logger.info(format_probe_result(result) if result else "Trained on all labels, so there is no score.")
    return result
