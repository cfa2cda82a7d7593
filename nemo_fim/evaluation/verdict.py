"""What a report comes to, and what a reader must know to trust it. The terminal and the page both say this."""

from typing import Any

from nemo_fim.evaluation.scores import TITLES

_DECIDING = ("pass_at_1", "exact_match", "accuracy")
_HABITS = ("empty_rate", "stop_rate")
"""A model can improve these by writing anything at all, so they are no gain by themselves."""
_FEW_CLUSTERS = 10
HEADLINES = {
    "better": "Better than the baseline",
    "worse": "Worse than the baseline",
    "mixed": "Better in some ways, worse in others",
    "unclear": "No clear gain over the baseline",
}


def deciding_score(report: dict[str, Any]) -> str | None:
    return next((name for name in _DECIDING if name in report), None)


def verdict(report: dict[str, Any]) -> str:
    """A key of HEADLINES. Only one score can make it "better", so that trying many does not find a gain in noise."""
    gains, losses = _moved(report, "better"), _moved(report, "worse")
    if losses:
        return "mixed" if gains else "worse"
    return "better" if deciding_score(report) in gains else "unclear"


def _moved(report: dict[str, Any], direction: str) -> list[str]:
    ignored = _HABITS if direction == "better" else ("stop_rate",)
    return [name for name, own in report["comparison"].items() if own["verdict"] == direction and name not in ignored]


def reasons(report: dict[str, Any]) -> list[str]:
    """The deciding score's change, then the others that count."""
    if (name := deciding_score(report)) is None:
        return ["No task has code in its middle, so there is nothing to score."]
    change = report["comparison"][name]
    low, high = (100 * end for end in change["interval"])
    finding = "beyond noise" if change["verdict"] in ("better", "worse") else change["verdict"]
    sentences = [
        f"{TITLES[name]} went from {report['baseline'][name]:.1%} to {report[name]:.1%}: "
        f"{100 * change['change']:+.1f} points (95% interval {low:+.1f} to {high:+.1f}), which is {finding}. "
        f"It rose on {change['rose']:,} tasks and fell on {change['fell']:,}."
    ]
    for direction in ("better", "worse"):
        if others := [TITLES[other].lower() for other in _moved(report, direction) if other != name]:
            sentences.append(f"{direction.capitalize()}, beyond noise: {', '.join(others)}.")
    return sentences


def in_words(change: dict[str, Any]) -> str:
    return change["verdict"] + (", beyond noise" if change["verdict"] in ("better", "worse") else "")


def cautions(report: dict[str, Any]) -> list[str]:
    baseline, sentences = report.get("baseline", {}), []
    for title, own in (("", report), ("In the baseline, ", baseline)):
        if own.get("missing"):
            sentences.append(f"{title}{own['missing']:,} tasks have no completion, and count as failures.")
        if own.get("shortened"):
            sentences.append(f"{title}{own['shortened']:,} prompts were shortened to fit the model's context.")
        if sent_none := own.get("context_effect", {}).get("sent_none"):
            sentences.append(f"{title}{sent_none:,} tasks have context, but none of it fitted into their prompts.")
    if (empty := report["empty_middles"])["tasks"]:
        before = f", and the baseline {baseline['empty_middles']['left_empty']:,}" if baseline else ""
        exception = " but pass@1" if "pass_at_1" in report else ""
        sentences.append(
            f"{empty['tasks']:,} tasks have an empty middle, and are in no score{exception}. "
            f"The model rightly left {empty['left_empty']:,} of them empty{before}."
        )
    for key, unit in (("files", "file"), ("commits", "commit")):
        if 0 < (count := report[key]) < min(_FEW_CLUSTERS, report["tasks"]):
            sentences.append(
                f"The tasks come from only {count} {key if count > 1 else unit}, so the intervals are wide. "
                f"More {key} would narrow them."
            )
    return sentences


def provenance(report: dict[str, Any]) -> list[str]:
    """Which tasks were used, and how the models were asked."""
    source, count = report["source"], report["tasks"]
    chosen = {
        "all": f"all {count:,} in",
        "first": f"the first {count:,} of {source['tasks']:,} in",
        "sample": f"{count:,} drawn at random from the {source['tasks']:,} in",
        "cut": f"{count:,} cut from the validation split, and saved in",
    }[source["chosen"]]
    spread = " and ".join(f"{report[key]:,} {key}" for key in ("files", "commits") if report[key] > 1)
    sentences = [f"Tasks: {chosen} {source['file']}." + (f" They come from {spread}." if spread else "")]
    for title, own in (("Prompts were", report), ("The baseline's were", report.get("baseline", {}))):
        if own.get("format"):
            editor = f", as {own['editor']} sends them" if own.get("editor") else ""
            context = ", without the tasks' context" if own.get("context") == "without" else ""
            sentences.append(f"{title} in the {own['format']} format{editor}{context}.")
    if report.get("editor") and "format" not in report.get("baseline", report):
        sentences.append("The baseline's completions were scored as they are, without the editor's stops.")
    return sentences
