"""Lists of rows: how they are found and read, and what a network makes of them."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import qfleet
from benchmarks.simulators.knapsack import Knapsack
from qfleet.actors.exploration import exploration_noise, fitted_noise
from qfleet.agents.assemble import make_algorithm
from qfleet.config.layers import new_config
from qfleet.envs.ragged import padded_length
from qfleet.envs.rows import MOST_ROWS, label_code
from qfleet.runs.policy_file import describe_policy
from qfleet.system.tensors import write_tensors
from tests.actors.untrained import random_params
from tests.envs import lists
from tests.envs.lists import Largest, Neighbour, Shown, best_offer, regret
from tests.envs.quirky import planned
from tests.envs.stepping import batch_of, inspected
from tests.support import LAUNCHPAD, RAY, REVERB, in_full_only, train_tiny

ROW = spaces.Box(0, 1, (2,))
QUICK = {"steps": 3000, "samples_per_insert": 16, "batch_size": 64, "discount": 0.0}


def of_lengths(lowest, highest, actions):
    def draw(random):
        return random.random((random.integers(lowest, highest + 1), 2), np.float32)

    return lambda: Shown(spaces.Sequence(ROW, stack=True), actions, draw)


def untrained(run_dir, env, **settings):
    """A policy with random parameters."""
    found = inspected(env)
    config = new_config(
        None, {"env": "unused", "hidden_sizes": (8, 8), **found.settled, **settings}
    )
    params = random_params(make_algorithm(config, found.spec))
    about = describe_policy(config, found.spec)
    write_tensors(run_dir / "policy.safetensors", {"params": params}, about)
    return qfleet.load(run_dir)


@pytest.mark.parametrize(
    ("env", "candidates"),
    [
        (Largest, "offers"),
        (Knapsack, "items"),
        (Neighbour, "observation"),
        (of_lengths(1, 3, actions=3), "observation"),
        (of_lengths(0, 30, actions=50), "observation"),
        (of_lengths(2, 9, actions=5), None),
        (of_lengths(0, 2, actions=2), None),
    ],
)
def test_candidates_are_found_where_the_lengths_fit_the_actions(env, candidates):
    found = inspected(env)
    assert found.settled["candidates"] == candidates
    assert found.spec.lists


@pytest.mark.parametrize(
    ("env", "doubt"),
    [
        (lambda: Shown(spaces.Box(0, 1, (4, 4)), 4), "square"),
        (lambda: Shown(spaces.Box(0, 1, (9, 2)), 9, lambda _: np.zeros((9, 2), "f4")), "alike"),
        (lambda: Shown(spaces.Dict(a=spaces.Box(0, 1, (2, 3)), b=ROW), 2), "another field"),
        (
            lambda: gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 2),
            "alike|history",
        ),
    ],
)
def test_a_table_whose_places_may_count_is_read_as_it_is(env, doubt):
    found = inspected(env)
    assert not found.spec.lists
    assert any(word in found.doubt for word in doubt.split("|"))


def test_the_setting_settles_any_doubt():
    def two_lists():
        return Shown(spaces.Dict(a=spaces.Sequence(ROW), b=spaces.Sequence(ROW)), 99)

    with pytest.raises(qfleet.InputError, match="candidates=a or candidates=b"):
        inspected(two_lists)
    assert inspected(two_lists, candidates="b").spec.candidates == "observation/b"
    assert not inspected(Knapsack, candidates=None).spec.lists
    with pytest.raises(qfleet.InputError, match="must be a Sequence"):
        inspected(Knapsack, candidates="room")


def test_what_cannot_read_rows_gets_a_table_as_it_is_and_is_refused_a_sequence():
    assert not planned(Knapsack, memory="gru", steps=1000).task.spec.lists
    with pytest.raises(qfleet.InputError, match=r"offers is a list of rows.*with memory"):
        planned(Largest, memory="gru", steps=1000)


def test_rows_are_read_alike_as_a_list_and_as_columns():
    spec = inspected(Largest).spec
    rows = [{"size": 0.5, "kind": 1}, {"size": 0.25, "kind": 0}]
    columns = {"size": np.array([0.5, 0.25]), "kind": np.array([1, 0])}
    flat = spec.stack([{"offers": rows}, {"offers": columns}, {"offers": ()}], [{}])
    expected = np.zeros((3, 8, 3))
    expected[:2, :2] = [[2, 0.5, 1], [2, 0.25, 0]]
    np.testing.assert_array_equal(flat["observation/offers"], expected)
    np.testing.assert_array_equal(flat["action_mask"], expected[..., 0] > 0)


@pytest.mark.parametrize(
    ("offers", "message"),
    [
        ([{"size": np.nan, "kind": 0}], "NaN"),
        ([{"size": 1, "kind": 2}], "kind holds a value outside"),
        ([{"size": 1}], "kind is missing"),
        ([{"size": "big", "kind": 0}], "not numeric"),
        ({"size": [1, 1], "kind": [0]}, "differ in length"),
        (None, "not a list of rows"),
        ([{"size": 1, "kind": 0}] * (MOST_ROWS + 1), "4,097 rows, and the limit is 4,096"),
    ],
)
def test_faulty_rows_are_named(offers, message):
    with pytest.raises(qfleet.RunError, match=message):
        inspected(Largest).spec.stack([{"offers": offers}], [{}])


@given(st.integers(0, MOST_ROWS))
def test_padding_is_at_most_a_third(length):
    assert length <= padded_length(length) <= max(8, 1.5 * length)


def test_few_lengths_are_ever_compiled():
    assert len(set(map(padded_length, range(MOST_ROWS + 1)))) == 19


def test_exploration_is_even_among_the_rows_that_there_are():
    scores = np.tile([0, -np.inf, 5, 0, -np.inf], (30_000, 1))
    noise = exploration_noise(0.3, (30_000, 8), np.random.default_rng(0))
    shares = np.bincount((scores + fitted_noise(noise, scores)).argmax(1), minlength=5) / 30_000
    np.testing.assert_allclose(shares, [0.1, 0, 0.8, 0.1, 0], atol=0.01)


AGENTS = [
    {"dueling": "greedy"},
    {"agent": "rainbow", "num_atoms": 5, "v_min": -1, "v_max": 1},
    in_full_only(pytest.param({"agent": "qr-dqn", "num_quantiles": 4, "dueling": False})),
    in_full_only(pytest.param({"agent": "iqn", "acting_quantiles": 4})),
    in_full_only(pytest.param({"agent": "fqf", "num_quantiles": 4})),
]


@pytest.mark.parametrize("settings", AGENTS)
def test_permuting_rows_permutes_values_and_padding_changes_nothing(tmp_path, settings):
    policy, random = untrained(tmp_path, Largest, **settings), np.random.default_rng(0)
    offers, order = lists.offers(random, 7), random.permutation(7)
    values = policy.q_values({"offers": offers})
    assert values.shape == (7,)
    assert np.ptp(values) > 1e-3
    shuffled = {"offers": [offers[place] for place in order]}
    padded = policy.q_values([shuffled, {"offers": lists.offers(random, 30)}])[0]
    np.testing.assert_allclose(padded, [*values[order], *[-np.inf] * 23], rtol=1e-4, atol=1e-5)


def test_rows_that_the_mask_forbids_change_nothing(tmp_path):
    policy, (observation, _) = untrained(tmp_path, Knapsack), Knapsack(9).reset(seed=0)
    shorter = {name: x if name == "room" else x[2:] for name, x in observation.items()}
    observation["action_mask"][:2] = 0
    expected = [-np.inf, -np.inf, *policy.q_values(shorter)]
    np.testing.assert_allclose(policy.q_values(observation), expected, rtol=1e-4, atol=1e-5)


def test_renumbering_a_graphs_nodes_permutes_values(tmp_path):
    policy, random = untrained(tmp_path, Neighbour), np.random.default_rng(0)
    (graph, _), order = lists.ring(random, 6), random.permutation(6)
    other = spaces.GraphInstance(graph.nodes[order], None, order.argsort()[graph.edge_links][::-1])
    values = policy.q_values(graph)
    assert len(np.unique(values.round(5))) > 2  # The edges tell unmarked nodes apart.
    np.testing.assert_allclose(policy.q_values(other), values[order], rtol=1e-4, atol=1e-5)


def session_of(run_dir):
    onnxruntime = pytest.importorskip("onnxruntime")
    return onnxruntime.InferenceSession(str(qfleet.export(run_dir, output=run_dir / "x.onnx")))


@pytest.mark.parametrize(
    "settings", [*AGENTS, in_full_only(pytest.param({"start_from_rule": True}))]
)
def test_onnx_takes_any_number_of_rows(tmp_path, settings):
    policy, session = untrained(tmp_path, Largest, **settings), session_of(tmp_path)
    for count in (1, 100):
        offers = lists.offers(np.random.default_rng(count), count)
        inputs = {
            "observation/offers/size": np.float32([[x["size"] for x in offers]]),
            "observation/offers/kind": np.int32([[x["kind"] for x in offers]]),
        }
        values, action = session.run(["q_values", "action"], inputs)
        np.testing.assert_allclose(values[0], policy.q_values({"offers": offers}), 1e-3, 1e-4)
        assert action == [policy({"offers": offers})]


def test_onnx_takes_graphs_masks_and_empty_sets(tmp_path):
    graph, _ = lists.ring(np.random.default_rng(0), 11)
    table, _ = Knapsack(13).reset(seed=0)
    table["action_mask"][3] = 0
    words = spaces.Sequence(spaces.Text(5))
    cases = [
        (Neighbour, graph, {"/nodes": graph.nodes, "/edges/edge_links": graph.edge_links}),
        (Knapsack, table, {"/items": table["items"], "/room": table["room"]}),
        (lambda: Shown(words, 2), (), {"": []}),
        (lambda: Shown(words, 2), ("a", "b"), {"": [label_code("a"), label_code("b")]}),
    ]
    for number, (env, observation, arrays) in enumerate(cases):
        (run_dir := tmp_path / str(number)).mkdir()
        policy, session = untrained(run_dir, env), session_of(run_dir)
        dtype = np.float32 if env is Knapsack else np.int32
        inputs = {f"observation{name}": np.array([x], dtype) for name, x in arrays.items()}
        inputs |= {"action_mask": table["action_mask"][None] > 0} if env is Knapsack else {}
        values = session.run(["q_values"], inputs)[0][0]
        np.testing.assert_allclose(values, policy.q_values(observation), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("env", [Largest, lists.couriers])
def test_workers_give_the_same_steps_as_one_process(env):
    found, played = inspected(env, env_kwargs={"longest": 20}), []
    for vectorization in ("sync", "workers"):
        with batch_of(found, 5, vectorization) as envs:
            envs.reset(0)
            played.append([envs.step(np.arange(5) % 2) for _ in range(10)])
    for ours, theirs in zip(*played, strict=True):
        for step in (ours, theirs):  # Each process pads to its own longest list.
            for shown in filter(None, (step.observation, step.final_observation)):
                shown |= {
                    name: x[x.any(axis=-1)][..., :] for name, x in shown.items() if x.ndim > 2
                }
                shown["action_mask"] = shown["action_mask"].sum(axis=1)
        np.testing.assert_equal(tuple(ours), tuple(theirs))


def test_a_policy_from_short_lists_serves_long_ones_everywhere(run_dir, tmp_path):
    result = train_tiny(run_dir, Largest, env_kwargs={"longest": 6}, **QUICK)
    assert regret(result.policy, 6) < 0.02
    assert regret(result.policy, 300) < 0.1
    longer = {"env_kwargs": {"longest": 40}}
    assert qfleet.evaluate(result, episodes=10, **longer)["mean_return"] > 3.5
    leads = qfleet.compare(result, best_offer, "random", episodes=10, **longer)["differences"]
    assert -0.3 < leads[0]["mean"] <= 0 < leads[1]["mean"]
    again = train_tiny(tmp_path / "again", Largest, init_from=run_dir, steps=50, **longer)
    assert regret(again.policy, 6) < 0.02


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"agent": "rainbow"},
        {"agent": "qr-dqn", "num_quantiles": 8},
        {"agent": "iqn", "num_quantiles": 4, "target_quantiles": 4, "acting_quantiles": 4},
        {"agent": "m-dqn"},
        {"rule": best_offer},
        {"vectorization": "workers", "actors": 2},
        REVERB,
        LAUNCHPAD,
        RAY,
    ],
)
def test_candidates_are_learned_through_a_resume(run_dir, capfd, settings):
    train_tiny(run_dir, Largest, env_kwargs={"longest": 20}, **QUICK | settings)
    result = qfleet.resume(run_dir, steps=4000)
    assert "refills" not in capfd.readouterr().err
    assert regret(result.policy, 20) < 0.1


@pytest.mark.full
def test_a_graphs_edges_are_learned_from(run_dir):
    policy = train_tiny(run_dir, Neighbour, **QUICK).policy
    graphs = [lists.ring(np.random.default_rng(seed), 40) for seed in range(10)]
    assert all(policy(graph) == answer for graph, answer in graphs)


@pytest.mark.full
def test_a_set_is_pooled_where_the_action_picks_no_row(run_dir):
    class AnyLarge(Largest):
        def __init__(self):
            super().__init__(longest=6)
            self.action_space = spaces.Discrete(2)

        def step(self, action):
            reward = float(action == any(offer["size"] > 0.8 for offer in self.offers))
            return self.show(), reward, True, False, {}

    assert train_tiny(run_dir, AnyLarge, **QUICK, eval_episodes=100).summary["eval_return"] > 0.9


def test_a_rule_that_names_no_row_is_refused(run_dir):
    with pytest.raises(qfleet.InputError, match=r"rule returned 9.*index of a candidate"):
        train_tiny(run_dir, Largest, rule=lambda observation: 9)


def test_a_length_counts_only_up_to_the_longest_in_training(run_dir):
    policy = train_tiny(run_dir, Largest, env_kwargs={"longest": 10}).policy
    offers = lists.offers(np.random.default_rng(0), 5)
    five, ten, forty = (policy.q_values({"offers": offers * times})[:5] for times in (1, 2, 8))
    assert five != pytest.approx(ten, rel=1e-4)
    assert forty == pytest.approx(ten, rel=1e-4)
