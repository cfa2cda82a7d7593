"""The report as text."""

from typing import Any

from nemo_fim.evaluation.scores import GROUPS, TITLES
from nemo_fim.evaluation.verdict import HEADLINES, cautions, in_words, provenance, reasons
from nemo_fim.terminal_text import visible


def render(report: dict[str, Any]) -> str:
    parts = [_scores(report), _groups(report)]
    parts += [_context(report, "The model"), _context(report.get("baseline", {}), "The baseline")]
    if "verdict" in report:
        parts.append([f"{HEADLINES[report['verdict']]}.", *reasons(report)])
    written = [f"Completions: {report['completions']}", *([f"Page: {report['html']}"] if report["html"] else [])]
    parts.append([*cautions(report), *provenance(report), *written])
    return "\n\n".join("\n".join(visible(line).rstrip() for line in part) for part in parts if part)


def _scores(report: dict[str, Any]) -> list[str]:
    baseline, changes = report.get("baseline"), report.get("comparison", {})
    heading = f"{report['tasks']:,} tasks"
    lines = [f"{heading:<21}{'Score':>7}  {'95% interval':<17}" + (f"{'Baseline':>9}{'Change':>8}" if baseline else "")]
    for name, (low, high) in report["intervals"].items():
        line = f"{TITLES[name]:<21}{report[name]:>7.1%}  {f'{low:.1%} to {high:.1%}':<17}"
        lines.append(line + (f"{baseline[name]:>9.1%}{_change(changes[name])}" if baseline and name in changes else ""))
    return lines


def _change(change: dict[str, Any]) -> str:
    return f"{100 * change['change']:>+8.1f}  {in_words(change)} (p = {change['p_value']:.2g})"


def _groups(report: dict[str, Any]) -> list[str]:
    lines = []
    for key in GROUPS:
        for name, own in report[key].items():
            group = f"{name!a} middles" if key == "kinds" else ascii(name)
            line = f"Exact match in {group}: {own['exact_match']:.1%} of {own['tasks']:,}"
            if "comparison" in own:
                before = report["baseline"][key][name]["exact_match"]
                line += f" (baseline {before:.1%}; {in_words(own['comparison']['exact_match'])})"
            lines.append(line)
    return lines


def _context(report: dict[str, Any], title: str) -> list[str]:
    if not (effect := report.get("context_effect")):
        return []
    lines = [f"{title}, on {effect['tasks']:,} tasks with context", f"{'With':>28}{'Without':>9}{'Change':>8}"]
    for name, change in effect["comparison"].items():
        lines.append(f"{TITLES[name]:<21}{effect['with'][name]:>7.1%}{effect['without'][name]:>9.1%}{_change(change)}")
    return lines
