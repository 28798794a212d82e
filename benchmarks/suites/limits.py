"""Whether runs keep their limits, and at what cost, on problems whose optima are exact."""

import statistics
from functools import partial

from benchmarks import harness, tables
from benchmarks.operations.limited import LIMITED, limited_model_of
from benchmarks.suite import Contender, Figures, Results, Suite


def trained(name: str, seed: int) -> Figures:
    model = limited_model_of(LIMITED[name])
    figures = harness.probe(harness.PYTHON, f"limits {name}", seed)
    return figures | {"optimum": model.optimum, "rule_gap": model.gap(model.rule_choices())}


def table(results: Results) -> str:
    def row(label: str, limits: str, optimum: str, runs: Figures) -> list[str]:
        mean = {name: statistics.fmean(runs[name]) for name in ("gap", "rule_gap", "cpu_seconds")}
        return [
            *(label, limits, optimum),
            f"{mean['rule_gap']:.2f}%",
            f"{mean['gap']:.2f}% ({max(runs['gap']):.2f}%)",
            *(f"{sum(runs[x])} of {len(runs[x])}" for x in ("is_kept", "claims_kept")),
            tables.rounded(mean["cpu_seconds"]),
        ]

    rows = []
    for name, problem in LIMITED.items():
        limits = ", ".join(f"`{limit}`" for limit in problem.limits)
        rows.append(row(problem.label, limits, f"{results[name]['optimum'][0]:.4g}", results[name]))
    names = ("gap", "rule_gap", "cpu_seconds", "is_kept", "claims_kept")
    runs = {name: [x for key in LIMITED for x in results[key][name]] for name in names}
    header = ["Problem", "Limits", "Optimum", "Tuned rule", "qfleet", "Truly kept", "Said to be"]
    return tables.markdown([*header, "CPU seconds"], [*rows, row("**All**", "", "", runs)])


SUITE = Suite({x: Contender(partial(trained, x), LIMITED[x].label) for x in LIMITED}, 5, table)
