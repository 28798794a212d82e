"""Runs the benchmarks, and rewrites the tables and plots of the docs from their results.

It can be stopped at any time, and goes on from the last finished trial.
"""

import argparse

from benchmarks import harness, suite, tables
from benchmarks.suites import SUITES


def publish(name: str) -> None:
    results, chosen = harness.stored(name), SUITES[name]
    if missing := [key for key in chosen.contenders if key not in results]:
        print(f"\n{name} is not complete until these are measured: {', '.join(missing)}")
        return
    if chosen.summary:
        tables.put_in(harness.ROOT / "README.md", f"{name}-summary", chosen.summary(results))
    table = f"{chosen.table(results)}\n\n{tables.machines(results)}"
    if not any(tables.put_in(page, name, table) for page in harness.ROOT.glob("docs/**/*.md")):
        print(f"\nNo page has the marker <!-- {name} -->, so this table is only printed.")
    elif chosen.draw:
        chosen.draw(results)
    print(f"\n{name}\n{table}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"Of {', '.join(SUITES)}.")
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="Keeps the others' results.")
    parser.add_argument("--seeds", type=int, help="How many, in place of the suite's number.")
    parser.add_argument("--again", action="store_true", help="Forgets finished trials first.")
    parser.add_argument("--redraw", action="store_true", help="Measures nothing.")
    options = parser.parse_args()
    names = options.suites or list(SUITES)
    if unknown := set(names) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")
    known = [key for name in names for key in SUITES[name].contenders]
    if unknown := set(options.only or ()) - set(known):
        parser.error(f"no such contender: {', '.join(unknown)}. Choose from {', '.join(known)}")
    for name in names if options.again else ():
        suite.forget(name, SUITES[name], options.only)
    for name in names:
        if not options.redraw:
            chosen = SUITES[name]
            suite.run(name, chosen._replace(seeds=options.seeds or chosen.seeds), options.only)
        with harness.alone():
            publish(name)


if __name__ == "__main__":
    main()
