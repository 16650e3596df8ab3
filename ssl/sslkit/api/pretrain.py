"""Pretrains an encoder, or resumes a run."""

from pathlib import Path
from typing import Any

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import BackboneLike, Overrides, RecipeLike, load_user_config
from sslkit.config.sweeps import Sweep, load_sweep_configs
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.files import PathLike, resolve_output_path
from sslkit.pipeline.preparation import prepare_run
from sslkit.pipeline.runner import check_needs_no_labels, run_training
from sslkit.pipeline.sweeps import run_sweep
from sslkit.training.run_directory import RunDirectory


@check_argument_types
@translate_runtime_errors()
def pretrain(
    recipe: RecipeLike,
    data: Data,
    out: PathLike,
    *,
    val: Data | None = None,
    backbone: BackboneLike | None = None,
    init: PathLike | None = None,
    teacher: PathLike | None = None,
    extend: PathLike | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    duration: str | float | None = None,
    seed: int | None = None,
    wandb: str | None = None,
    tensorboard: bool | None = None,
    sweep: Sweep = (),
    set: Overrides = (),
) -> Path:
    """Train an encoder on unlabelled images or molecules. Calling it again resumes the run.

    Args:
        recipe: `auto`, a method's name or class, a shipped recipe's name or a YAML file.
        data: A path, a torch `Dataset` or a list of SMILES.
        out: The run directory.
        val: Labelled data for a kNN score during training. Its labels never train.
        init: An encoder to continue. With `val`, the best encoder is then kept.
        teacher: The encoder that `distill` learns from.
        extend: A run whose settings and whole state this one takes over. The length is then the new total.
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
        sweep: Settings to try every combination of, as `{"optimizer.lr": [1e-3, 3e-3]}` or
            `["optimizer.lr=1e-3,3e-3"]`. `out` then holds a run for each, and `ranking.csv`.
        set: Any other settings, as `{"optimizer.lr": 1e-3}` or `["optimizer.lr=1e-3"]`.

    Returns:
        `out`.

    Raises:
        InputError: If a path, setting or file cannot be used.
        Stopped: After saving, on Ctrl-C, SIGTERM or SIGUSR1, or when the data storage is unavailable.
        TrainingError: If the loss is not finite, the encoder collapses, or a device or the disk fails.
    """
    options: dict[str, Any] = {"backbone": backbone, "init": init, "teacher": teacher, "extend": extend}
    options |= {"image_size": image_size, "batch_size": batch_size, "seed": seed}
    options |= {"epochs": epochs, "steps": steps, "duration": duration, "wandb": wandb, "tensorboard": tensorboard}
    run = RunDirectory(resolve_output_path(out, directory=True))
    if sweep:
        run_sweep(load_sweep_configs(recipe, options, set, sweep), data, val, run.path, get_distributed_context())
        return run.path
    user_config = load_user_config(recipe, options, set)
    check_needs_no_labels(user_config)
    context = get_distributed_context()
    run_training(prepare_run(user_config, data, val, run, context, context.hardware), run, context)
    return run.path
