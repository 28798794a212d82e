"""The shipped `nodes` manifests on a real Kubernetes, by the commands that the manual gives."""

import itertools
import json
import re
import secrets
import shutil

import pytest

import qfleet
from tests import support
from tests.clusters.kubernetes import IMAGE, Kubernetes
from tests.docker.tools import DOCKER
from tests.launch.faults import goes_on, last_row
from tests.support import TINY, flags, is_learning, rows_of, summary_of

pytestmark = [pytest.mark.clusters, pytest.mark.timeout(2400)]

ROLES = ["actor", "evaluator", "replay", "learner"]
SIMULATOR = """
import time, gymnasium

class Levers(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit, self.left = self.np_random.integers(2), 10
        return self.lit, {}

    def step(self, action):
        time.sleep(0.01)
        reward, self.lit = float(action == self.lit), self.np_random.integers(2)
        self.left -= 1
        return self.lit, reward, self.left == 0, False, {}
"""
SETTINGS = TINY | {"env": "my_simulator:Levers", "discount": 0.0, "learning_rate": 0.01}
SETTINGS |= {"checkpoint_every": 3600, "envs_per_actor": 1}


def wait_for(condition):
    support.wait_for(condition, pause=1)


class Namespace:
    """A user's copy of the manifests, and a volume that belongs to root."""

    def __init__(self, cluster, folder, kind):
        self._cluster, self._folder, self.name = cluster, folder, kind.lower()
        self.manifests = shutil.copytree(DOCKER / "kubernetes", folder / "manifests")
        self.run_dir = folder / "volume/default"
        self.run_dir.parent.mkdir()
        (folder / "my_simulator.py").write_text(SIMULATOR)
        self.edit("nodes/kustomization.yaml", "registry.example.com/qfleet", IMAGE.split(":")[0])
        self.edit("nodes/kustomization.yaml", "newTag: launchpad", "newTag: test")
        self.edit("nodes/actors.yaml", "parallelism: 8", "parallelism: 1")
        for name in ("actors", "learner", "replay"):  # The node has two cores.
            self.edit(f"nodes/{name}.yaml", r'cpu: "\d"', "cpu: 100m")
        cluster.kubectl("create", "namespace", self.name)
        self._add_volume(kind)
        self.kubectl("apply", "-f", self.manifests / "storage.yaml")
        secret = f"--from-literal=secret={secrets.token_hex(32)}"
        self.kubectl("create", "secret", "generic", "qfleet-secret", secret)
        self.kubectl("create", "configmap", "qfleet-code", f"--from-file={folder}/my_simulator.py")

    def kubectl(self, *arguments):
        return self._cluster.kubectl(f"--namespace={self.name}", *arguments)

    def edit(self, name, old, new):
        text, count = re.subn(old, new, (self.manifests / name).read_text(), flags=re.DOTALL)
        assert count
        (self.manifests / name).write_text(text)

    def apply(self, **settings):
        words = "".join(f'            - "{word}"\n' for word in flags(**SETTINGS | settings))
        self.edit("nodes/learner.yaml", r"args:\n.*?(?= +- --actors=)", f"args:\n{words}")
        self.kubectl("apply", "-k", self.manifests / "nodes")

    def delete(self):
        self.kubectl("delete", "-k", self.manifests / "nodes")
        wait_for(lambda: not self.pods())

    def pods(self, *options):
        return self._cluster.get("pods", f"--namespace={self.name}", *options)

    def jobs(self, condition):
        """The names of those that are `Complete` or `Failed`."""
        return {
            job["metadata"]["name"].removeprefix("qfleet-")
            for job in self._cluster.get("jobs", f"--namespace={self.name}")
            if any(x["type"] == condition for x in job["status"].get("conditions", ()))
        }

    def describe(self):
        logs = self.kubectl("logs", "-l", "job-name", "--prefix", "--tail=20", "--ignore-errors")
        return self.kubectl("get", "pods,jobs,pvc,events") + logs

    def _add_volume(self, kind):
        on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}
        spec = {
            kind: {"path": str(self.run_dir.parent)},
            "capacity": {"storage": "20Gi"},
            "accessModes": ["ReadWriteMany"],
            "claimRef": {"namespace": self.name, "name": "qfleet-runs"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        }
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": self.name}}
        (self._folder / "volume.json").write_text(json.dumps(volume | {"spec": spec}))
        self.kubectl("apply", "-f", self._folder / "volume.json")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as kubernetes:
        yield kubernetes


@pytest.fixture
def namespace(request, cluster, tmp_path):
    made = Namespace(cluster, tmp_path, request.param)
    yield made
    print(made.describe())
    made.kubectl("delete", "jobs", "--all")


@pytest.mark.parametrize("namespace", ["local"], indirect=True)
def test_a_restricted_run_is_scaled_loses_each_pod_is_deleted_and_ends(namespace, monkeypatch):
    run_dir, level = namespace.run_dir, "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, level)
    namespace.apply(steps=10**9)
    wait_for(lambda: is_learning(run_dir))
    namespace.kubectl("patch", "job", "qfleet-actor", "-p", '{"spec": {"parallelism": 2}}')
    wait_for(lambda: last_row(run_dir)["actors"] == 2)
    namespace.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=120s")

    for role in ROLES:
        selector = f"--selector=job-name=qfleet-{role}"
        namespace.kubectl("delete", "pods", selector)
        wait_for(lambda x=selector: namespace.pods(x, "--field-selector=status.phase=Running"))
        wait_for(goes_on(run_dir))
    jobs = json.loads(namespace.kubectl("get", "jobs", "--output=json"))["items"]
    assert [job["status"].get("failed", 0) for job in jobs] == [0] * len(ROLES)

    namespace.delete()
    before = rows_of(run_dir)
    namespace.apply(steps=before[-1]["env_steps"] + 1000)
    wait_for(lambda: namespace.jobs("Complete") == set(ROLES))
    rows = rows_of(run_dir)
    assert rows[: len(before)] == before
    assert all(a["env_steps"] < b["env_steps"] for a, b in itertools.pairwise(rows))
    assert summary_of(run_dir)["rewound_steps"] == 0
    assert rows[len(before)]["replay_size"] >= 0.9 * before[-1]["replay_size"]
    monkeypatch.syspath_prepend(run_dir.parents[1])
    assert qfleet.evaluate(run_dir, env="my_simulator:Levers")["mean_return"] == 10


@pytest.mark.parametrize("namespace", ["hostPath"], indirect=True)
def test_a_volume_that_ignores_fs_group_is_named_and_can_be_taken_over(namespace):
    namespace.apply(steps=600)
    wait_for(lambda: "learner" in namespace.jobs("Failed"))
    assert "Permission denied" in namespace.kubectl("logs", "job/qfleet-learner")
    namespace.delete()

    namespace.edit("own-volume.yaml", r"image: \S+", f"image: {IMAGE}")
    namespace.kubectl("apply", "-f", namespace.manifests / "own-volume.yaml")
    wait_for(lambda: namespace.jobs("Complete") == {"own-volume"})
    namespace.apply(steps=600)
    wait_for(lambda: namespace.jobs("Complete") >= set(ROLES))
    assert summary_of(namespace.run_dir)["env_steps"] >= 600
