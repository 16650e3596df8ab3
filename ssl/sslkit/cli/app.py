"""The `sslkit` command."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import sslkit
from sslkit.cli.command import Command, call_api
from sslkit.cli.options import (
    DATA_HELP,
    ENCODER_HELP,
    LABELLED_HELP,
    AnySetting,
    BackboneName,
    Bands,
    Baseline,
    BatchSize,
    Blocks,
    ClusterSeed,
    DataPath,
    DataSetting,
    Duration,
    EncoderName,
    Epochs,
    Features,
    Group,
    Ignore,
    ImageSize,
    Log,
    OptionalTable,
    Probes,
    RecipeName,
    RunPath,
    Seed,
    Split,
    Steps,
    StoredBackbone,
    Target,
    Task,
    TensorBoard,
    TestPath,
    TileSamples,
    Wandb,
)
from sslkit.console import is_first_process
from sslkit.errors import SslkitError
from sslkit.outcomes import DONE, record_outcome

app = typer.Typer(
    help="Self-supervised pretraining: from unlabelled images or molecules to a scored, portable encoder.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


_QUEUED_COMMANDS = ("compare", "curate", "embed", "finetune", "pack", "predict", "probe", "search", "select")


@app.command(cls=Command)
def demo(out: Annotated[Path, Option(help="Where the images, run and export go.")] = Path("sslkit-demo")) -> None:
    """Pretrain, probe, report and export on handwritten digits, offline, in one to two minutes."""
    sslkit.demo(out)


@app.command(cls=Command)
def pretrain(
    recipe: RecipeName,
    data: DataPath,
    out: RunPath,
    val: Annotated[Path | None, Option(help="Labelled data for a kNN score during training.")] = None,
    backbone: BackboneName = None,
    init: Annotated[str | None, Option(metavar="ENCODER", help="Continue this encoder, published or your own.")] = None,
    teacher: Annotated[str | None, Option(metavar="ENCODER", help="The encoder that distill learns from.")] = None,
    extend: Annotated[Path | None, Option(metavar="RUN", help="Take over its whole state, up to a new length.")] = None,
    image_size: ImageSize = None,
    batch_size: BatchSize = None,
    epochs: Epochs = None,
    steps: Steps = None,
    duration: Duration = None,
    seed: Seed = None,
    wandb: Wandb = None,
    tensorboard: TensorBoard = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE,...", help="A run for each value, ranked on --val. Repeatable.")
    ] = None,
    set: AnySetting = None,
) -> None:
    """Train an encoder on unlabelled images or molecules."""
    call_api("pretrain", locals(), saves=True)


@app.command(cls=Command)
def finetune(
    encoder: Annotated[str, Argument(help=f"{ENCODER_HELP} Or scratch, for random weights.")],
    train: Annotated[Path, Option(help=LABELLED_HELP)],
    out: RunPath,
    test: Annotated[Path | None, Option(help="The same for testing. Default: a held-out part of --train.")] = None,
    target: Target = None,
    group: Group = None,
    task: Task = None,
    split: Split = None,
    ignore: Ignore = None,
    log: Log = False,
    ensemble: Annotated[int, Option(help="For molecules: train this many models, and average them.")] = 1,
    baseline: Annotated[bool, Option(help="For molecules: score the random forest too.")] = True,
    all_labels: Annotated[bool, Option("--all-labels", help="Hold nothing out, and score nothing.")] = False,
    recipe: Annotated[str, Option(help="A shipped recipe's name or a YAML file.")] = "finetune",
    backbone: BackboneName = None,
    image_size: ImageSize = None,
    batch_size: BatchSize = None,
    epochs: Epochs = None,
    steps: Steps = None,
    duration: Duration = None,
    seed: Seed = None,
    wandb: Wandb = None,
    tensorboard: TensorBoard = None,
    set: AnySetting = None,
) -> None:
    """Train a whole encoder and a head on labels, and score them."""
    call_api("finetune", locals(), saves=True)


@app.command(cls=Command)
def predict(
    run: Annotated[Path, Argument(metavar="PREDICTOR", help="From probe --save or finetune, or an export of either.")],
    data: DataPath,
    out: Annotated[Path, Option(help="A .csv. For masks: a directory, or for one image a .tif or .png.")],
    per_tile: Annotated[bool, Option("--per-tile", help="A row per tile, with its map coordinates.")] = False,
    coverage: Annotated[float | None, Option(help="Of the conformal sets and intervals. Default: 0.9.")] = None,
    confidence: Annotated[bool, Option("--confidence", help="Write each mask's probabilities too.")] = False,
    backbone: StoredBackbone = None,
    set: DataSetting = None,
) -> None:
    """Write a predictor's classes, quantities or masks."""
    call_api("predict", locals())


@app.command(cls=Command)
def probe(
    encoder: EncoderName,
    train: Annotated[Path, Option(help=LABELLED_HELP)],
    test: TestPath = None,
    target: Target = None,
    group: Group = None,
    task: Task = None,
    split: Split = None,
    log: Log = False,
    probes: Probes = None,
    features: Features = "pooled",
    blocks: Blocks = 1,
    ignore: Ignore = None,
    json: Annotated[Path | None, Option(help="Write the scores to this file.")] = None,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Write the first probe as a predictor, for predict.")
    ] = None,
    baseline: Baseline = True,
    curve: Annotated[bool, Option(help="Score with 1, 5, 10 and 100 labels per class too.")] = True,
    backbone: StoredBackbone = None,
    set: AnySetting = None,
) -> None:
    """Score a frozen encoder on labelled images or molecules."""
    call_api("probe", locals(), saves=True)


@app.command(cls=Command)
def compare(
    encoders: Annotated[list[str], Argument(metavar="ENCODER...", help=f"{ENCODER_HELP} RUN@steps is all snapshots.")],
    train: Annotated[Path | None, Option(help=LABELLED_HELP)] = None,
    test: TestPath = None,
    target: Target = None,
    group: Group = None,
    task: Task = None,
    split: Split = None,
    log: Log = False,
    probes: Probes = None,
    backbone: StoredBackbone = None,
    suite: Annotated[str | None, Option(help="In place of --train: a YAML file of datasets, or a shipped one.")] = None,
    root: Annotated[Path | None, Option(help="Where the suite's paths start. Default: its directory.")] = None,
    out: Annotated[Path | None, Option(help="A .json, .csv, .md or .html.")] = None,
    baseline: Baseline = True,
    set: AnySetting = None,
) -> None:
    """Score encoders on a dataset or a suite, with intervals on their differences."""
    call_api("compare", locals())


@app.command(cls=Command)
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run directories.")],
    out: Annotated[Path | None, Option(help="Default: the run's report.html, or sslkit-report.html.")] = None,
    data: Annotated[Path | None, Option(help="The runs' training data, if it has moved.")] = None,
    train: Annotated[Path | None, Option(help=f"{LABELLED_HELP} Default: the runs' --val.")] = None,
    test: TestPath = None,
    target: Target = None,
    group: Group = None,
    task: Task = None,
    split: Split = None,
    colour: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Colour the feature map by it. Repeatable.")
    ] = None,
    bands: Bands = None,
    backbone: StoredBackbone = None,
) -> None:
    """Write one offline page of scores, curves and sample images."""
    call_api("report", locals())


@app.command(cls=Command)
def embed(
    encoder: EncoderName,
    data: DataPath,
    out: Annotated[Path, Option(help="A .npz, .parquet or .csv.")],
    per_tile: Annotated[bool, Option("--per-tile", help="A row per tile, instead of their mean.")] = False,
    group: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Average the rows of each group. Repeatable.")
    ] = None,
    batch: Annotated[str | None, Option(metavar="COLUMN", help="Standardise each of its values apart.")] = None,
    control: Annotated[str | None, Option(metavar="COLUMN=VALUE", help="The samples to standardise by.")] = None,
    features: Features = "pooled",
    blocks: Blocks = 1,
    backbone: StoredBackbone = None,
    set: DataSetting = None,
) -> None:
    """Write each sample's features to a file."""
    call_api("embed", locals())


@app.command(cls=Command)
def curate(
    encoder: EncoderName,
    data: DataPath,
    out: Annotated[Path, Option(help="A .csv of the kept samples. The dropped ones and a page go beside it.")],
    size: Annotated[int | None, Option(help="Keep this many, balanced over clusters.")] = None,
    threshold: Annotated[
        float | None, Option(help="The similarity from which images are copies. Default: 0.92.")
    ] = None,
    seed: ClusterSeed = 0,
    per_tile: TileSamples = False,
    backbone: StoredBackbone = None,
    set: DataSetting = None,
) -> None:
    """List the samples to keep: no near-duplicates, and with --size, balanced."""
    call_api("curate", locals())


@app.command(cls=Command)
def select(
    encoder: EncoderName,
    data: DataPath,
    count: Annotated[int, Option(help="How many samples to choose.")],
    out: OptionalTable = None,
    target: Annotated[list[str] | None, Option(metavar="COLUMN", help="Rows with a value here are labelled.")] = None,
    labelled: Annotated[Path | None, Option(help="Other data, which is labelled already.")] = None,
    seed: ClusterSeed = 0,
    per_tile: TileSamples = False,
    backbone: StoredBackbone = None,
    set: DataSetting = None,
) -> None:
    """Choose the samples that are most worth labelling."""
    call_api("select", locals())


@app.command(cls=Command)
def search(
    encoder: EncoderName,
    data: DataPath,
    query: Annotated[str, Option(help="An image file or a SMILES string, or data of several.")],
    count: Annotated[int, Option(help="Neighbours per query.")] = 10,
    out: OptionalTable = None,
    per_tile: TileSamples = False,
    backbone: StoredBackbone = None,
    set: DataSetting = None,
) -> None:
    """List the samples that are most like a query."""
    call_api("search", locals())


@app.command(cls=Command)
def export(
    encoder: EncoderName,
    out: Annotated[Path, Option(help="A new directory.")],
    format: Annotated[str | None, Option(help="For images: timm (default), transformers or onnx.")] = None,
    data: Annotated[
        Path | None, Option(help="Fit an RGB encoder to these images' channels and intensity range.")
    ] = None,
    train: Annotated[Path | None, Option(help="Labelled data, for a score in the model card.")] = None,
    test: TestPath = None,
    target: Target = None,
    group: Group = None,
    task: Task = None,
    split: Split = None,
    head: Annotated[bool, Option(help="Keep the head of a predictor or a fine-tuned run.")] = True,
    backbone: StoredBackbone = None,
    set: DataSetting = None,
) -> None:
    """Write an encoder that loads without sslkit."""
    call_api("export", locals())


@app.command(cls=Command)
def pack(
    data: Annotated[Path, Argument(help=DATA_HELP)],
    out: Annotated[Path, Option(help="A new directory. The same command resumes it.")],
    side: Annotated[int | None, Option(help="Shrink images to at most this shorter side.")] = None,
    keep_encoded: Annotated[
        bool, Option("--keep-encoded", help="Store the files as they are: smaller, slower.")
    ] = False,
    set: DataSetting = None,
) -> None:
    """Decode many small files once, into a few large ones."""
    call_api("pack", locals())


@app.command(cls=Command)
def preview(
    recipe: RecipeName,
    data: DataPath,
    out: Annotated[Path, Option(help="A .png.")] = Path("sslkit-preview.png"),
    backbone: BackboneName = None,
    image_size: ImageSize = None,
    examine: Annotated[int, Option(help="How many images to read for the summary.")] = 2000,
    bands: Bands = None,
    set: AnySetting = None,
) -> None:
    """Draw the augmented views of some samples, and summarise the data."""
    call_api("preview", locals())


@app.command(cls=Command, context_settings={"ignore_unknown_options": True})
def submit(
    context: typer.Context,
    command: Annotated[
        list[str],
        Argument(metavar="RECIPE OPTIONS...", help="As for pretrain. Or another command, and its options."),
    ],
    time: Annotated[str, Option(help="Each job's time limit, such as 04:00:00. The run may take many jobs.")],
    nodes: int = 1,
    gpus_per_node: Annotated[int | None, Option(help="One process each. Default: 1 if the partition has GPUs.")] = None,
    cpus_per_task: Annotated[int | None, Option(help="Default: 12, or a GPU's share of the node if less.")] = None,
    mem: Annotated[str | None, Option(help="Per node, such as 64G.")] = None,
    partition: str | None = None,
    account: str | None = None,
    qos: str | None = None,
    constraint: str | None = None,
    sbatch: Annotated[list[str] | None, Option(metavar="--NAME=VALUE", help="Any sbatch option. Repeatable.")] = None,
    setup: Annotated[list[str] | None, Option(help="A shell line such as 'module load cuda'. Repeatable.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check, write and print the script, but do not submit.")] = False,
) -> None:
    """Check a command and queue it on SLURM. Training requeues itself until it ends."""
    name, words = (command[0], command[1:]) if command[0] in _QUEUED_COMMANDS else ("pretrain", command)
    commands: Any = typer.main.get_command(app)
    options = commands.commands[name].make_context(name, list(words), parent=context.parent).params
    if name == "finetune":
        options["finetune_recipe"] = options.pop("recipe")
    sslkit.submit(
        options.pop("recipe", name),
        time=time,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        cpus_per_task=cpus_per_task,
        mem=mem,
        partition=partition,
        account=account,
        qos=qos,
        constraint=constraint,
        sbatch=sbatch or (),
        setup=setup or (),
        dry_run=dry_run,
        **options,
    )


def main() -> None:
    outcome = SslkitError.outcome
    try:
        app(prog_name="sslkit")
    except SystemExit as end:
        outcome = outcome if end.code else DONE
        raise
    except (SslkitError, OSError) as raised:
        error = raised if isinstance(raised, SslkitError) else SslkitError(raised)
        outcome = error.outcome
        if is_first_process() or not error.on_every_process:
            origin = "" if is_first_process() else f" on rank {os.environ['RANK']}"
            print(error if isinstance(error, sslkit.Stopped) else f"error{origin}: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    finally:
        record_outcome(outcome)
