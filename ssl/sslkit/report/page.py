"""Renders the report as one self-contained HTML page, without scripts or external resources."""

from base64 import b64encode
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from io import BytesIO
from itertools import cycle
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from PIL import Image

from sslkit import __version__
from sslkit.evaluation.metrics import METRICS, PRIMARY_METRICS
from sslkit.evaluation.scores import Json
from sslkit.report import charts, score_tables
from sslkit.report.charts import COLOURS, Chart, Series, build_chart, build_scatter_chart
from sslkit.report.column_maps import ColumnMap, choose_colours
from sslkit.report.gallery import Grid, Point
from sslkit.settings import flatten_config
from sslkit.training.run_directory import MetricsRecord, find_best_record, get_modality_name, get_sample_count

_CURVES = {
    "loss": "Loss",
    "val_knn": "kNN accuracy on --val, %",
    "feature_rank": "Feature rank (near 1: collapsed)",
    "feature_spread": "Feature spread (near 0: collapsed)",
    "prototypes_used": "Prototypes in use",
    "samples_per_second": "Samples per second",
}
_MAX_LISTED = 30
_CONFUSED_CLASSES = 20
_MAX_LOSSLESS_SIZE = 64  # pixels a side


@dataclass
class RunReport:
    name: str
    config: dict[str, Any]
    metrics: list[MetricsRecord]
    failure: str = ""
    scores: Json | None = None
    snapshot_scores: dict[int, Json] = field(default_factory=dict)  # by step
    grids: list[Grid] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    column_maps: list[ColumnMap] = field(default_factory=list)

    @property
    def noun(self) -> str:
        return get_modality_name(self.config)

    @property
    def progress(self) -> str:
        last = self.metrics[-1] if self.metrics else {}
        config = self.config
        step = last.get("step", 0)
        total = last.get("total_steps")
        steps = (
            f"{step:,} steps"
            if step == total
            else f"unfinished, at step {step:,}" + (f" of {total:,}" if total else "")
        )
        description = (
            f"{config['method']['name']} with {config['backbone']['name']} on {get_sample_count(config):,} {self.noun}"
        )
        row = find_best_record(self.metrics)
        kept = f" The encoder is that of step {row['step']:,}." if row else ""
        return f"{description}; {steps} in {timedelta(seconds=round(last.get('seconds', 0)))}.{kept}"

    @property
    def verdict(self) -> tuple[str, str]:
        """The verdict's CSS class, and its text."""
        if self.failure:
            return "worse", f"The run stopped itself. {self.failure}"
        if not self.scores:
            advice = "For a score beside the untrained backbone, run: sslkit report RUN --train LABELLED"
            return "level", f"Not scored: without labels, nothing here shows that the encoder is useful. {advice}"
        gap = score_tables.get_main_difference(self.scores)
        if not gap:
            return "level", score_tables.format_verdict(self.scores)
        text = score_tables.format_verdict(self.scores)
        if "selected_images" in self.scores:
            text += f" The encoder was selected on these {self.noun}, which inflates its score."
        return score_tables.classify_difference(self.scores["task"], gap), text

    @property
    def settings(self) -> str:
        return yaml.safe_dump(
            {key: value for key, value in self.config.items() if key != "run"}, sort_keys=False, default_flow_style=None
        )

    @property
    def parts(self) -> list[score_tables.Table]:
        tables = (
            [score_tables.build_part_table(self.scores, part, _MAX_LISTED) for part in ("per_class", "by_group")]
            if self.scores
            else []
        )
        return [table for table in tables if table]

    @property
    def maps(self) -> list[ColumnMap]:
        labels = [point.label for point in self.points]
        return [ColumnMap("Map of the features", labels, choose_colours(labels)), *self.column_maps] if labels else []

    @property
    def scatter_charts(self) -> list[Chart]:
        """Predicted against measured quantities."""
        pairs = self.scores[self.scores["probes"][0]].get("pairs", {}) if self.scores else {}
        return [
            build_scatter_chart(f"Predicted {name}", "measured", points) for name, points in pairs.items() if points
        ]

    @property
    def confusion(self) -> list[tuple[str, list[tuple[int, float]]]]:
        """Per true class, each predicted class's count and fraction. Of too many classes, the most confused ones."""
        if not (self.scores and (cells := self.scores[self.scores["probes"][0]].get("confusion"))):
            return []
        counts = {(truth, predicted): count for truth, predicted, count in cells}
        totals = Counter[int]()
        for truth, _, count in cells:
            totals[truth] += count
        worst_first = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair]))
        classes = sorted(list(dict.fromkeys(number for pair in worst_first for number in pair))[:_CONFUSED_CLASSES])
        return [
            (
                self.scores["classes"][truth],
                [(count := counts.get((truth, predicted), 0), count / max(1, totals[truth])) for predicted in classes],
            )
            for truth in classes
        ]


def render_page(runs: list[RunReport], gaps: dict[str, Json]) -> str:
    """`gaps` holds the later runs' differences from the first."""
    colours = [COLOURS[index % len(COLOURS)] for index in range(len(runs))]
    curves = [
        build_chart(
            title,
            "step",
            [
                Series(
                    run.name,
                    colour,
                    [(row["step"], row[key] * (100 if "%" in title else 1)) for row in run.metrics if key in row],
                )
                for run, colour in zip(runs, colours, strict=True)
            ],
        )
        for key, title in _CURVES.items()
    ]
    scored = {}
    metadata = runs[0].scores
    if metadata:
        rows = {run.name: run.scores or {} for run in runs}
        baselines = {name: scores.get("baselines", {}) for name, scores in rows.items()}
        sources = {f"{name}, at its start": found["source"] for name, found in baselines.items() if "source" in found}
        if "random_init" in metadata["baselines"]:
            rows |= {f"{name}, untrained": found["random_init"] for name, found in baselines.items()}
        scored = {
            "setting": score_tables.describe_protocol(metadata),
            "table": score_tables.build_score_table(
                rows | sources | score_tables.build_fingerprint_rows(metadata), metadata
            ),
            "curve": _build_label_curves(rows, colours, PRIMARY_METRICS[metadata["task"]]),
            "steps": _build_step_chart("Snapshots", {run.name: run.snapshot_scores for run in runs}, metadata),
            "notes": [_compare_with_first(name, runs[0].name, gap, metadata) for name, gap in gaps.items()]
            + _describe_leakage(metadata),
        }
    return load_template("page.html").render(
        title=", ".join(run.name for run in runs),
        runs=list(zip(runs, colours, strict=True)),
        differences=_build_difference_table(runs),
        curves=list(filter(None, curves)),
        scored=scored,
        comparisons=[],
    )


def render_comparison_page(result: Json) -> str:
    """The result of `compare`: a table per dataset, and the scores of any snapshots against their steps."""
    comparisons = []
    for title, found in result["data"].items():
        by_run: dict[str, dict[int, Json]] = {}
        for name, snapshot in result.get("steps", {}).items():
            by_run.setdefault(snapshot["run"], {})[snapshot["step"]] = found["scores"][name]
        comparisons.append(
            {
                "title": title,
                "table": score_tables.build_score_table(found["scores"], found),
                "setting": score_tables.describe_protocol(found),
                "chart": _build_step_chart("Snapshots", by_run, found),
                "keys": list(zip(by_run, cycle(COLOURS))),
            }
        )
    return load_template("page.html").render(
        title="Comparison", runs=[], differences=[], curves=[], scored={}, comparisons=comparisons
    )


def _build_step_chart(title: str, scores_by_run: dict[str, dict[int, Json]], metadata: Json) -> Chart | None:
    """The main probe's score against the step."""
    probe = metadata["probes"][0]
    metric = PRIMARY_METRICS[metadata["task"]]
    metric_title = score_tables.get_metric_title(metric)
    factor = 100 if "%" in metric_title else 1
    series = [
        Series(name, colour, [(step, factor * scores[step][probe][metric]) for step in sorted(scores)])
        for (name, scores), colour in zip(scores_by_run.items(), cycle(COLOURS))
    ]
    return build_chart(f"{title}: {probe} {metric_title}", "step", series)


def _build_difference_table(runs: list[RunReport]) -> score_tables.Table:
    """A row for each setting in which the runs differ."""
    settings = [flatten_config({key: run.config[key] for key in run.config if key != "run"}) for run in runs]
    rows = [
        [name, *(str(values.get(name, "-")) for values in settings)]
        for name in dict.fromkeys(name for values in settings for name in values)
    ]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return [["setting", *(run.name for run in runs)], *differing] if differing else []


def _compare_with_first(name: str, first: str, gaps: Json, metadata: Json) -> str:
    probe = metadata["probes"][0]
    gap = gaps[probe]
    metric = PRIMARY_METRICS[metadata["task"]]
    difference = score_tables.format_estimate(metric, gap["difference"], gap["interval"], "+")
    standing = score_tables.RELATIONS[score_tables.classify_difference(metadata["task"], gap)]
    return f"{name} {standing} {first}: {difference} in {probe} {METRICS[metric].title}."


def _describe_leakage(metadata: Json) -> list[str]:
    noun = metadata["samples"]
    counts = {
        f"tested {noun} are identical to a training {noun[:-1]}": metadata["identical_images"],
        f"tested {noun} are near-duplicates of a training {noun[:-1]}": metadata.get("near_duplicate_images"),
        "groups are in both the training and the test set": metadata["shared_groups"],
    }
    return [f"{count:,} {description}, which inflates the scores." for description, count in counts.items() if count]


def _build_label_curves(rows: dict[str, Json], colours: list[str], metric: str) -> Chart | None:
    title = score_tables.get_metric_title(metric)
    factor = 100 if "%" in title else 1
    count_key = "labels_per_class" if metric == "top1" else "labels"
    series = [
        Series(
            name,
            colours[index % len(colours)],
            [(point[count_key], factor * point["mean"]) for point in scores["label_curve"]],
            dashed=index >= len(colours),
            spreads=tuple(factor * point["deviation"] for point in scores["label_curve"]),
        )
        for index, (name, scores) in enumerate(rows.items())
    ]
    return build_chart(
        f"With few labels: {title}", f"{count_key.replace('_', ' ')} (dashed: untrained)", series, log_x=True
    )


def _to_data_uri(image: Image.Image) -> str:
    kind = "png" if image.width <= _MAX_LOSSLESS_SIZE else "jpeg"
    file = BytesIO()
    image.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{b64encode(file.getvalue()).decode()}"


@cache
def load_template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("sslkit.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = _to_data_uri
    return environment.get_template(name, globals={"version": __version__, "W": charts.WIDTH, "H": charts.HEIGHT})
