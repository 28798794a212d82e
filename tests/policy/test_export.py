import shutil
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import qfleet
from qfleet.agents.assemble import make_algorithm
from qfleet.cli import main
from qfleet.config.layers import new_config
from qfleet.config.presets import PLAIN
from qfleet.config.settings import TORSOS
from qfleet.envs.spaces import make_spec
from qfleet.policy.export import export_policy
from qfleet.runs.policy_file import SavedPolicy, describe_policy
from qfleet.system.tensors import write_tensors
from tests.actors.untrained import random_params
from tests.support import ROOT, in_full_only
from tests.toy_envs import Fork

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

VECTOR = spaces.Box(-3, 3, (6,))
ACTIONS = spaces.Discrete(4)
C51 = {"distributional": True, "v_min": -3.0, "v_max": 7.0, "num_atoms": 11}
NEST = spaces.Dict(
    camera=spaces.Box(0, 255, (3, 7, 8), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-2, 2, (2,), np.float64)]),
    switches=spaces.MultiBinary(3),
    half=spaces.Box(-2, 2, (2,), np.float16),
    flags=spaces.Box(0, 1, (2,), bool),
    counts=spaces.Box(0, 5, (2,), np.int16),
)


def save_policy(run_dir, space=VECTOR, actions=ACTIONS, info=(), **settings):
    """Writes a policy with random parameters."""
    spec = make_spec(space, actions, dict(info))
    config = new_config(PLAIN, {"env": "unused", "hidden_sizes": (16, 8)} | settings)
    params = random_params(make_algorithm(config, spec))
    write_tensors(run_dir / "policy.safetensors", {"params": params}, describe_policy(config, spec))
    return spec


def exported(run_dir, torso=None, last=False):
    export_policy(SavedPolicy.read(run_dir, last), run_dir / "policy.onnx", torso)
    return onnxruntime.InferenceSession(str(run_dir / "policy.onnx"))


def check_export(run_dir, space=VECTOR, actions=ACTIONS, info=(), size=5, **settings):
    """Compares a batch with the loaded policy's, and then its first row alone."""
    spec = save_policy(run_dir, space, actions, info, **settings)
    torso, depth = settings.get("torso"), settings.get("frame_stack", 1)
    torso = None if torso in TORSOS else torso  # The file says which.
    session, policy = exported(run_dir, torso), qfleet.load(run_dir, torso=torso)
    batched = batch_space(space, size)
    batched.seed(size)
    *earlier, newest = frames = [batched.sample() for _ in range(depth)]
    inputs, mask = {}, None
    for field in spec.fields:
        stack = np.stack([field.pick(frame) for frame in frames], 1).astype(field.dtype)
        inputs[field.name] = stack if depth > 1 else stack[:, 0]
    if spec.mask_source == "info":
        mask = np.random.default_rng(size).random((size, spec.actions.count)) < 0.5
        mask[1:2] = False  # A final observation may allow nothing.
        inputs["action_mask"] = mask
    elif spec.mask_source:
        inputs["action_mask"] = newest["action_mask"] != 0

    for frame in earlier:
        policy(frame, mask)
    expected, best = policy.q_values(newest, mask), policy(newest, mask)
    assert not np.allclose(expected[0], expected[1:], atol=1e-3)
    for rows in (size, 1):
        given = {name: x[:rows] for name, x in inputs.items()}
        q_values, action = session.run(["q_values", "action"], given)
        np.testing.assert_allclose(q_values, expected[:rows], rtol=1e-4, atol=2e-5)
        np.testing.assert_array_equal(action, best[:rows], strict=True)
    return session


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_sizes": ()},
        {"activation": "tanh", "dueling": True},
        {"activation": "elu", "noisy": True},
        {"dueling": "greedy", "noisy": True},
        {"activation": "gelu", "layer_norm": True, **C51},
        {"activation": "silu", "dueling": True, "noisy": True, **C51},
        {"normalize_observations": True, "reward_scale": 0.1},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_heads(tmp_path, settings):
    check_export(tmp_path, **settings)


@pytest.mark.parametrize(
    ("space", "frame_stack"),
    [
        (spaces.Discrete(7, start=2), 1),
        (spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]), 2),
        (spaces.Box(0, 255, (36, 44, 3), np.uint8), 1),
        (spaces.Box(0, 255, (16, 17), np.uint8), 3),
        (spaces.Box(0, 1, (2, 6, 7), bool), 2),
        (NEST, 2),
    ],
    ids=["one-hot", "many one-hot", "channels last", "grey", "channels first", "nest"],
)
def test_automatic_torsos(tmp_path, space, frame_stack):
    check_export(tmp_path, space, frame_stack=frame_stack, normalize_observations=True)


@pytest.mark.parametrize(
    "torso", ["data-efficient", "glimpse", pytest.param("impala-btr", marks=pytest.mark.full)]
)
def test_named_torsos(tmp_path, torso):
    space = spaces.Box(0, 255, (52, 56), np.uint8)
    check_export(tmp_path, space, torso=torso, frame_stack=2, normalize_images=True)


def test_mask_from_info_with_frames_and_a_discrete_start(tmp_path):
    actions = spaces.Discrete(5, start=-2)
    session = check_export(tmp_path, VECTOR, actions, {"action_mask": None}, frame_stack=3)
    assert [(x.name, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("observation", ["batch", 3, 6]),
        ("action_mask", ["batch", 5]),
        ("q_values", ["batch", 5]),
        ("action", ["batch"]),
    ]
    assert session.get_modelmeta().custom_metadata_map["format_version"] == "1"


def test_mask_in_the_observation_with_multi_discrete_actions(tmp_path):
    space = spaces.Dict(state=VECTOR, action_mask=spaces.MultiBinary(6))
    session = check_export(tmp_path, space, spaces.MultiDiscrete([2, 3], start=[1, -1]))
    assert [x.name for x in session.get_inputs()] == ["observation/state", "action_mask"]


def residual_convolutions(pixels):
    x = (pixels - 100).astype(jnp.float32) / 255  # Wraps around, as uint8 does.
    x = hk.Conv2D(4, (3, 2), stride=(1, 2))(jnp.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)]))
    x = hk.max_pool(x, (3, 2, 1), (2, 1, 1), "SAME")
    x += hk.Conv2D(4, 3, rate=2, feature_group_count=2)(jax.nn.leaky_relu(x))
    x = hk.avg_pool(hk.GroupNorm(2)(x), (2, 3, 1), (2, 2, 1), "SAME")
    return x[:, ::-1, ::2].reshape(len(x), -1)


def attention(tokens):
    x = hk.Embed(9, 8)(tokens) + jnp.sin(jnp.arange(8.0))
    init = hk.initializers.VarianceScaling()
    causal = np.tril(np.ones((1, 1, 4, 4), bool))
    x += hk.MultiHeadAttention(2, 4, w_init=init)(x, x, x, mask=causal)
    return jax.nn.gelu(hk.RMSNorm(-1)(x), approximate=False).mean(axis=1)


def recurrent(frames):
    core = hk.LSTM(5)
    states, _ = hk.static_unroll(core, frames, core.initial_state(len(frames)), time_major=False)
    return states[:, -1]


def indexing(x):
    order = jnp.stack([x.argmax(-1), x.argmin(-1) + 3], -1)
    windows = jax.vmap(lambda row, i: jax.lax.dynamic_slice(row, [i], [3]))(x, order[:, 0])
    parts = [
        jnp.take_along_axis(x, order, -1, mode="fill", fill_value=0.5),
        windows,
        x[:, np.array([4, 0, 0])],
        jnp.tile(x[:, -2:], (1, 2)),
        jnp.cumsum(x, -1),
        *jnp.unstack(x.reshape(-1, 2, 3), axis=1),
    ]
    return jnp.concatenate(parts, -1)


def elementwise(x):
    jnp.sort(x)  # Cannot be exported, but nothing depends on it.
    a, b = jnp.split(x, 2, -1)
    parts = [
        hk.remat(jax.nn.softplus)(a),
        jax.nn.log_softmax(a) * jnp.sign(b),
        jnp.where((a > 0) ^ (b <= 1) & jnp.isfinite(a), a % 0.7, jnp.floor(b) - jnp.ceil(a)),
        jnp.abs(a) ** 1.5 + b**3 / 9 + jnp.cos(a) * jnp.arctan(b) + jnp.tan(a / 3),
        jax.lax.clamp(-1.0, a, 0.5) + jax.lax.erf(b) + jnp.sqrt(jnp.square(a) + 1),
        a.prod(-1, keepdims=True) + (b >= 0).all(-1, keepdims=True) + b.min(-1, keepdims=True),
    ]
    return jnp.concatenate(parts, -1)


def on_a_nest(nest):
    return nest["parts"][1] * nest["parts"][0][:, None] + (nest["flags"] | (nest["counts"] > 2))


@pytest.mark.parametrize(
    ("torso", "space", "frame_stack"),
    [
        (residual_convolutions, spaces.Box(0, 255, (9, 10, 2), np.uint8), 1),
        (attention, spaces.MultiDiscrete([9] * 4), 1),
        (recurrent, VECTOR, 3),
        (indexing, VECTOR, 1),
        (elementwise, VECTOR, 1),
        (on_a_nest, NEST, 1),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_own_torsos(tmp_path, torso, space, frame_stack):
    check_export(tmp_path, space, torso=torso, frame_stack=frame_stack, size=9)


def convolution_of_integers(x):
    whole = x.astype(jnp.int32)[:, None]
    return jax.lax.conv(whole, jnp.ones((1, 1, 2), jnp.int32), (1,), "VALID")[:, 0] / 2


@pytest.mark.parametrize(
    ("torso", "named"),
    [
        (lambda x: jnp.sort(x), "'sort'"),
        (lambda x: jax.debug.print("{}", x) or x, "jax.debug"),
        (lambda x: hk.Conv1DTranspose(2, 3, stride=2)(x[..., None]), "conv_general_dilated"),
        (convolution_of_integers, "on integers"),
        (lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), "bfloat16"),
        (lambda x: jax.pure_callback(np.sin, x, x), "callback"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, torso, named):
    save_policy(tmp_path, torso=torso)
    with pytest.raises(qfleet.InputError, match=named):
        exported(tmp_path, torso)
    assert not (tmp_path / "policy.onnx").exists()


def test_a_model_that_differs_from_its_policy_is_not_written(tmp_path):
    def chaotic(x):
        """Each step doubles any difference in rounding."""
        for _ in range(40):
            x = jnp.sin(4 * jnp.tanh(x))
        return x

    save_policy(tmp_path, torso=chaotic)
    with pytest.raises(qfleet.InputError, match=r"not the policy: its q_values has \S+ for"):
        exported(tmp_path, chaotic)
    assert [path.name for path in tmp_path.iterdir()] == ["policy.safetensors"]


def test_rounding_in_float16_is_no_difference(tmp_path):
    def halves(x):
        return jnp.tanh(3 * jnp.exp(-abs(x.astype(jnp.float16))) - 1).astype(jnp.float32)

    save_policy(tmp_path, torso=halves)
    assert exported(tmp_path, halves)


def test_without_onnxruntime_the_model_is_written_unchecked(tmp_path, monkeypatch, capsys):
    save_policy(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert exported(tmp_path)
    assert "With onnxruntime installed" in capsys.readouterr().err


def test_a_torso_is_imported_only_when_the_caller_names_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "exported_torso.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "config.toml").write_text('torso = "exported_torso:double"\n')
    monkeypatch.syspath_prepend(tmp_path)
    save_policy(tmp_path, torso="exported_torso:double")
    del sys.modules["exported_torso"]
    assert main(["export", str(tmp_path)]) == 2
    assert "--torso" in capsys.readouterr().err
    assert "exported_torso" not in sys.modules
    assert main(["export", str(tmp_path), "--torso", "exported_torso:double"]) == 0
    onnx.checker.check_model(str(tmp_path / "policy.onnx"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("policy.safetensors", "must end in .onnx"),
        ("policy.safetensors/policy.onnx", "not a folder"),
        ("folder.onnx", "is a folder"),
    ],
)
def test_a_bad_output_is_refused(tmp_path, name, cause):
    save_policy(tmp_path)
    (tmp_path / "folder.onnx").mkdir()
    with pytest.raises(qfleet.InputError, match=cause):
        export_policy(SavedPolicy.read(tmp_path), tmp_path / name)


def test_without_onnx_the_error_names_the_extra(tmp_path, monkeypatch):
    save_policy(tmp_path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(qfleet.InputError, match=r"\.\[onnx\]"):
        exported(tmp_path)


@pytest.mark.parametrize("memory", ["lstm", in_full_only("gru"), in_full_only("lru")])
def test_a_model_with_memory_steps_as_the_policy_does(tmp_path, memory):
    depth = 2 if memory == "gru" else 1
    save_policy(tmp_path, memory=memory, memory_size=4, frame_stack=depth)
    session, policy, random = exported(tmp_path), qfleet.load(tmp_path), np.random.default_rng(0)
    state, frames = np.zeros((3, session.get_inputs()[-1].shape[1]), np.float32), []
    for step in range(5):
        frames.append(random.normal(size=(3, 6)).astype("f4"))
        state[:, -1] = reward = random.normal(size=3) * (step > 0)
        shown = np.stack([frames[max(0, step - 1)], frames[-1]], 1) if depth > 1 else frames[-1]
        values, actions, state = session.run(None, {"observation": shown, "state": state})
        assert actions.tolist() == policy(frames[-1], reward=reward).tolist()
        np.testing.assert_allclose(values, policy.q_values(frames[-1]), atol=1e-5)


def test_best_and_last_policy_of_a_real_run(tmp_path):
    shutil.copytree(ROOT / "tests/data/format-1/dqn", tmp_path, dirs_exist_ok=True)
    # Another best policy, so that the two are sure to differ.
    save_policy(tmp_path, Fork.observation_space, Fork.action_space)
    observation, found = 0, []
    for last in (False, True):
        q_values, action = exported(tmp_path, last=last).run(None, {"observation": [observation]})
        policy = qfleet.load(tmp_path, last=last)
        np.testing.assert_allclose(q_values[0], policy.q_values(observation), atol=1e-5)
        assert action[0] == policy(observation)
        found.append(q_values)
    assert not np.allclose(*found)
