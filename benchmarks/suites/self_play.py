"""PettingZoo's tic-tac-toe and Connect Four by self-play, judged by searches."""

import qfleet
from benchmarks import harness, tables
from benchmarks.probes.searches import lost_games
from benchmarks.suite import Contender, Figures, Results, Suite

CONNECT_FOUR_SETTINGS = "--steps 2e6 --samples-per-insert 8 --envs-per-actor 64"
GAMES, OPENINGS = 1000, 200


def tic_tac_toe(seed: int) -> Figures:
    run_dir = harness.RUNS / "tic-tac-toe"
    arguments = f"--env pettingzoo.classic.tictactoe_v3:env --seed {seed}"
    summary = harness.train(harness.PYTHON, arguments, run_dir)
    policy = qfleet.load(run_dir)
    return {
        "lost_as_first": lost_games(policy, begins=True),
        "lost_as_second": lost_games(policy, begins=False),
        "against_random": summary["eval_return"],
        "versions": harness.versions_in(harness.PYTHON),
    }


def tic_tac_toe_table(results: Results) -> str:
    header = ["Games lost as the first", "As the second", "Mean against random play"]
    names = ("lost_as_first", "lost_as_second", "against_random")
    return tables.markdown(header, [[tables.each(results["dqn"][name]) for name in names]])


def connect_four(seed: int) -> Figures:
    run_dir = harness.RUNS / "connect-four"
    arguments = (
        f"--env pettingzoo.classic.connect_four_v3:env {CONNECT_FOUR_SETTINGS} --seed {seed}"
    )
    summary = harness.train(harness.PYTHON, arguments, run_dir)
    returns = harness.evaluate(harness.PYTHON, run_dir, GAMES)["returns"]
    command = [harness.PYTHON, "-m", "qfleet", "compare", run_dir]
    command += ["benchmarks.probes.searches:two_moves_deep", "--json", "--episodes", str(OPENINGS)]
    [match] = harness.last_line(command)["matches"]
    return {
        "minutes": summary["command_seconds"] / 60,
        "against_random": returns.count(1) / GAMES,
        **{name: match[name] for name in ("wins", "draws", "losses")},
        "versions": harness.versions_in(harness.PYTHON),
    }


def connect_four_table(results: Results) -> str:
    columns = (results["dqn"][x] for x in ("minutes", "against_random", "wins", "draws", "losses"))
    rows = [
        (str(seed), f"{minutes:.1f}", f"{share:.1%}", tables.each(ends))
        for seed, (minutes, share, *ends) in enumerate(zip(*columns, strict=True))
    ]
    header = ["Seed", "Minutes", "Won against random play", "Against the search: won, drawn, lost"]
    return tables.markdown(header, rows)


TIC_TAC_TOE = Suite({"dqn": Contender(tic_tac_toe, "dqn")}, 5, tic_tac_toe_table)
CONNECT_FOUR = Suite({"dqn": Contender(connect_four, "dqn")}, 1, connect_four_table)
