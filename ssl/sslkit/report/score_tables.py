"""Scores as words, plain tables, Markdown and rows."""

import re
from typing import Any

from sslkit.evaluation.metrics import METRICS, PRIMARY_METRICS
from sslkit.evaluation.scores import Json

_MAX_LISTED = 12  # classes or groups
_KINDS = {"multi-label": "labels", "regression": "targets"}
FINGERPRINTS = {
    "morgan": "Morgan fingerprints",
    "weisfeiler_lehman": "Weisfeiler-Lehman subtrees",
    "forest": "the random forest",
}
_BASELINE_TITLES = FINGERPRINTS | {
    "source": "the encoder that it started from",
    "random_init": "the same backbone untrained",
}
RELATIONS = {"better": "is better than", "worse": "is worse than", "level": "cannot be told from"}
RELATIONS["unknown"] = "has too few test groups or samples to be compared with"
MIN_VERDICT_UNITS = 6  # with fewer, even a win in every unit has a two-sided sign-test p above 0.05
Table = list[list[str]]  # the first row is the header


def format_number(metric: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    if metric in ("rmse", "mae"):
        return f"{value:{sign}.4g}"
    return f"{value:{sign}.3f}" if metric in ("auroc", "r2") else f"{100 * value:{sign}.1f}"


def format_estimate(metric: str, value: float, interval: list[float], sign: str = "") -> str:
    return f"{format_number(metric, value, sign)} ({' to '.join(format_number(metric, end, sign) for end in interval)})"


def get_metric_title(metric: str) -> str:
    return METRICS[metric].title + (", %" if metric not in ("auroc", "r2", "rmse", "mae") else "")


def classify_difference(task: str, gap: Json) -> str:
    """`better`, `worse` or `level` by the paired interval, or `unknown` with too few independent test units."""
    if gap.get("units", MIN_VERDICT_UNITS) < MIN_VERDICT_UNITS:
        return "unknown"
    low, high = gap["interval"]
    return "level" if low <= 0 <= high else "better" if (low > 0) != (task == "regression") else "worse"


def _get_difference(result: Json, baseline: str) -> Json:
    return result["over_untrained" if baseline == "random_init" else f"over_{baseline}"][result["probes"][0]]


def _choose_main_baseline(result: Json) -> str | None:
    """What the user would otherwise use: the `--init` source or the untrained backbone, or for molecules the best."""
    names = [name for name in ("source", "random_init", *FINGERPRINTS) if name in result["baselines"]]
    if "forest" not in names:
        return next(iter(names), None)
    sign = -1 if result["task"] == "regression" else 1
    return min(names, key=lambda name: sign * _get_difference(result, name)["difference"])


def get_main_difference(result: Json) -> Json | None:
    """The first probe's."""
    baseline = _choose_main_baseline(result)
    return _get_difference(result, baseline) if baseline else None


def format_verdict(result: Json) -> str:
    """Of the first probe."""
    metric = PRIMARY_METRICS[result["task"]]
    probe = result["probes"][0]
    unit = "%" * get_metric_title(metric).endswith("%")
    model = "fine-tuned model" if probe == "finetuned" else f"{probe} probe"
    score = f"The {model}'s {METRICS[metric].title} is {format_number(metric, result[probe][metric])}{unit}"
    main_baseline = _choose_main_baseline(result)
    if not main_baseline:
        return f"{score}."
    gap = _get_difference(result, main_baseline)
    others = [name for name in result["baselines"] if name != main_baseline and "forest" in result["baselines"]]
    baseline = "the best baseline, " * bool(others) + _BASELINE_TITLES[main_baseline]
    units = "groups" if result["test_groups"] else result["samples"]
    opening = {
        "better": f"Better than {baseline}.",
        "worse": f"Worse than {baseline}.",
        "level": f"These labels cannot tell this encoder from {baseline}.",
        "unknown": f"No verdict: a comparison with {baseline} needs {MIN_VERDICT_UNITS} test {units} or more.",
    }[classify_difference(result["task"], gap)]
    baseline_score = format_number(metric, result["baselines"][main_baseline][probe][metric])
    difference = format_estimate(metric, gap["difference"], gap["interval"], "+")
    sentences = [f"{opening} {score} against {baseline_score}{unit}, a difference of {difference}."]
    for name in others:
        gap = _get_difference(result, name)
        difference = format_estimate(metric, gap["difference"], gap["interval"], "+")
        sentences.append(
            f"It {RELATIONS[classify_difference(result['task'], gap)]} {_BASELINE_TITLES[name]}: {difference}."
        )
    return " ".join(sentences)


def build_fingerprint_rows(result: Json) -> dict[str, Json]:
    return {title: result["baselines"][name] for name, title in FINGERPRINTS.items() if name in result["baselines"]}


def describe_protocol(metadata: Json) -> str:
    task = metadata["task"]
    count = len(metadata["classes"])
    noun = metadata["samples"]
    kinds = _KINDS.get(task, "classes")
    groups = "scaffolds" if metadata.get("split") == "scaffold" else "groups"
    labels = f"{metadata['train_images']:,} labelled {noun}, {count:,} {kinds[:-1] if count == 1 else kinds}"
    tested = f"tested on {metadata['test_images']:,} others" + f" in other {groups}" * metadata["held_out_by_group"]
    if metadata["folds"] > 1:
        tested = f"cross-validated in {metadata['folds']} folds{f' of whole {groups}' * metadata['held_out_by_group']}"
    units = f"{metadata['test_groups']:,} {groups}" if metadata["test_groups"] > 1 else f"the {noun}"
    labels += " as log10" * metadata.get("log", False)
    return f"{labels}, {tested}. In brackets, 95% intervals over {units}."


def build_score_table(rows: dict[str, Json], metadata: Json) -> Table:
    """`rows` holds each encoder's scores."""
    metric = PRIMARY_METRICS[metadata["task"]]
    first = next(iter(rows.values()))
    further = list(first[metadata["probes"][0]]["intervals"])
    calibrated = any("calibration_error" in first[probe] for probe in metadata["probes"])
    table = [["probe", "", *map(get_metric_title, [metric, *further]), *["calibration error, %"] * calibrated]]
    for probe in metadata["probes"]:
        for name, scores in rows.items():
            is_forest = name == FINGERPRINTS["forest"]  # it is the same under every probe
            if is_forest and probe != metadata["probes"][0]:
                continue
            probe_scores = scores[probe]
            cells = [
                format_estimate(key, probe_scores[key], probe_scores["intervals"][key]) if key in probe_scores else "-"
                for key in further
            ]
            cells += [format_number("calibration", probe_scores.get("calibration_error"))] * calibrated
            table.append(
                [
                    "" if is_forest else probe,
                    name,
                    format_estimate(metric, probe_scores[metric], probe_scores["interval"]),
                    *cells,
                ]
            )
    return table


def build_part_table(result: Json, part: str, maximum: int) -> Table:
    """The first probe's `per_class` or `by_group` results. Of too many, the worst."""
    entries = result[result["probes"][0]].get(part, {})
    if len(entries) < 2:
        return []
    metrics = [key for key in next(iter(entries.values())) if key != "images"]
    title = "groups" if part == "by_group" else _KINDS.get(result["task"], "classes")
    names = list(entries)
    if len(names) > maximum:
        scored = [name for name in names if entries[name][metrics[0]] is not None]
        names = sorted(scored, key=lambda name: entries[name][metrics[0]], reverse=metrics[0] == "rmse")[:maximum]
        title = f"{title} (the worst of {len(entries):,})"
    header = [title, *("IoU, %" if key == "iou" else get_metric_title(key) for key in metrics), result["samples"]]
    return [header] + [
        [name, *(format_number(key, entries[name][key]) for key in metrics), f"{entries[name]['images']:,}"]
        for name in names
    ]


def _build_curve_table(rows: dict[str, Json], metric: str) -> Table:
    points = next(iter(rows.values()))["label_curve"]
    if not points:
        return []
    count_key = "labels" if "labels" in points[0] else "labels_per_class"
    return [[count_key.replace("_", " "), *(str(point[count_key]) for point in points)]] + [
        [
            name,
            *(
                f"{format_number(metric, score['mean'])} (sd {format_number(metric, score['deviation'])})"
                for score in scores["label_curve"]
            ),
        ]
        for name, scores in rows.items()
        if scores["label_curve"]
    ]


def align_table(table: Table) -> str:
    table = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def format_probe_result(result: Json) -> str:
    rows = {"encoder": result}
    if "source" in result["baselines"]:
        rows["starting encoder"] = result["baselines"]["source"]
    if "random_init" in result["baselines"]:
        rows["untrained backbone"] = result["baselines"]["random_init"]
    rows |= build_fingerprint_rows(result)
    tables = [build_part_table(result, "per_class", _MAX_LISTED), build_part_table(result, "by_group", _MAX_LISTED)]
    tables += [_build_curve_table(rows, PRIMARY_METRICS[result["task"]]), build_score_table(rows, result)]
    return "\n\n".join(
        [*(align_table(table) for table in tables if table), f"{describe_protocol(result)}\n{format_verdict(result)}"]
    )


def escape_markdown(text: str) -> str:
    """Escape `text`, and collapse its whitespace."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def format_comparison_markdown(result: Json) -> str:
    first = result["encoders"][0]
    columns = [["encoder", *map(escape_markdown, result["encoders"])]]
    for title, found in result["data"].items():
        metric = PRIMARY_METRICS[found["task"]]
        for probe in found["probes"]:
            scores = [found["scores"][name][probe] for name in result["encoders"]]
            gaps = [found["differences"][name][first][probe] for name in result["encoders"][1:]]
            columns.append(
                [
                    f"{escape_markdown(title)}: {probe} {get_metric_title(metric)}",
                    *(format_estimate(metric, score[metric], score["interval"]) for score in scores),
                ]
            )
            if gaps:
                columns.append(
                    [
                        "difference from the first",
                        "",
                        *(format_estimate(metric, gap["difference"], gap["interval"], "+") for gap in gaps),
                    ]
                )
    header, *rows = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n".join([header, "|---" * len(columns) + "|", *rows])


def build_comparison_rows(result: Json) -> dict[str, list[Any]]:
    """By column, a row for each dataset, encoder and probe. Differences are from the first encoder."""
    rows = []
    for title, found in result["data"].items():
        for name, scores in found["scores"].items():
            for probe in found["probes"]:
                metric = PRIMARY_METRICS[found["task"]]
                gap = found["differences"][name].get(result["encoders"][0], {}).get(probe)
                gaps = [gap["difference"], *gap["interval"]] if gap else [None] * 3
                rows.append([title, name, probe, metric, scores[probe][metric], *scores[probe]["interval"], *gaps])
    header = [
        "data",
        "encoder",
        "probe",
        "metric",
        "value",
        "low",
        "high",
        "difference",
        "difference_low",
        "difference_high",
    ]
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
