"""The manifests, as kubectl builds them, against Kubernetes' own schemas."""

import functools
import json
import shlex

import pytest

from qfleet.cli.parser import parse
from tests.docker.tools import DOCKER, output_of, tool
from tests.support import ROOT

yaml = pytest.importorskip("yaml", reason="PyYAML comes with the ray extra")

MANIFESTS = DOCKER / "kubernetes"
both = pytest.mark.parametrize("folder", ["nodes", "ray"])


@functools.cache
def objects_of(folder):
    built = output_of(tool("kubectl"), "kustomize", MANIFESTS / folder)
    return [*yaml.safe_load_all(built), yaml.safe_load((MANIFESTS / "storage.yaml").read_text())]


def of_kind(folder, kind):
    return [item for item in objects_of(folder) if item["kind"] == kind]


def pods_of(folder):
    pods = [job["spec"]["template"] for job in of_kind(folder, "Job")]
    for job in of_kind(folder, "RayJob"):
        cluster = job["spec"]["rayClusterSpec"]
        groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
        pods += [*(group["template"] for group in groups), job["spec"]["submitterPodTemplate"]]
    assert pods
    return pods


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


def volume_at(pod, path):
    (container,) = pod["spec"]["containers"]
    (mount,) = (x for x in container["volumeMounts"] if path.startswith(f"{x['mountPath']}/"))
    (volume,) = (x for x in pod["spec"]["volumes"] if x["name"] == mount["name"])
    return volume


def claim_at(pod, path):
    return volume_at(pod, path)["persistentVolumeClaim"]["claimName"]


def test_the_manifests_fit_the_schemas(tmp_path):
    # KubeRay's schema is in no package, so of a RayJob only the pods are judged.
    folders = ("nodes", "ray")
    objects = [item for x in folders for item in objects_of(x) if item["kind"] != "RayJob"]
    wrapper = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
    objects += [wrapper | {"template": pod} for x in folders for pod in pods_of(x)]
    file = tmp_path / "all.yaml"
    file.write_text("\n---\n".join(map(json.dumps, objects)))
    report = output_of(tool("kubernetes-validate"), "--strict", file)
    assert report.count(" passed ") == len(objects), report


@both
def test_the_network_policy_covers_every_pod_and_admits_no_stranger(folder):
    (policy,) = (item["spec"] for item in of_kind(folder, "NetworkPolicy"))
    own_pods = {"podSelector": policy["podSelector"]}
    assert all(selects(policy["podSelector"]["matchLabels"], pod) for pod in pods_of(folder))
    assert policy["policyTypes"] == ["Ingress", "Egress"]
    inside, *others = policy["ingress"]
    assert inside == {"from": [own_pods]}
    dashboard = [{"port": 8265}]  # Which asks for the token.
    assert [rule["ports"] for rule in others] == [dashboard] * (folder == "ray")
    inside, dns = policy["egress"]
    assert inside == {"to": [own_pods]}
    assert {port["port"] for port in dns["ports"]} == {53}


@both
def test_pods_run_the_chosen_image_without_root(folder):
    for pod in pods_of(folder):
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        (container,) = pod["spec"]["containers"]
        assert container["image"].endswith(":ray" if folder == "ray" else ":launchpad")


def test_the_node_commands_parse_and_agree_with_the_objects_around_them():
    (service,), (claim,) = of_kind("nodes", "Service"), of_kind("nodes", "PersistentVolumeClaim")
    roles, run_dirs = set(), {}
    for pod in pods_of("nodes"):
        (container,) = pod["spec"]["containers"]
        words = container["command"] + container["args"]
        assert words[:2] == ["qfleet", "node"]
        _, arguments = parse([word.replace("$(JOB_COMPLETION_INDEX)", "0") for word in words[1:]])
        roles.add(role := words[2])
        assert arguments["health_file"] in container["readinessProbe"]["exec"]["command"][-1]
        secret = volume_at(pod, arguments["secret_file"])["secret"]
        assert secret == {"secretName": "qfleet-secret", "defaultMode": 0o440}
        assert pod["spec"]["securityContext"]["fsGroup"] == 1000
        assert selects(service["spec"]["selector"], pod) == (role == "learner")
        if role == "learner":
            assert [port["port"] for port in service["spec"]["ports"]] == [int(arguments["port"])]
        else:
            assert arguments["learner"] == service["metadata"]["name"]
        if run_dir := arguments.get("run_dir"):
            run_dirs[role] = run_dir
            assert claim_at(pod, run_dir) == claim["metadata"]["name"]
            assert pod["spec"]["terminationGracePeriodSeconds"] >= 120
    assert roles == {"learner", "replay", "actor", "evaluator"}
    assert run_dirs["learner"] == run_dirs["replay"]


def test_the_ray_job_parses_and_fits_its_cluster():
    (job,), (claim,) = of_kind("ray", "RayJob"), of_kind("ray", "PersistentVolumeClaim")
    program, *words = shlex.split(job["spec"]["entrypoint"])
    _, arguments = parse(words)
    assert (program, arguments["launch"], arguments["resume"]) == ("qfleet", "ray", True)
    run_dir = arguments["run_dir"]

    cluster = job["spec"]["rayClusterSpec"]
    assert claim_at(cluster["headGroupSpec"]["template"], run_dir) == claim["metadata"]["name"]
    (workers,) = cluster["workerGroupSpecs"]
    cpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"]
    assert workers["replicas"] * int(cpus) >= int(arguments["actors"])
    assert cluster["authOptions"] == {"mode": "token"}
    pins = (ROOT / "constraints/python-3.11-and-later.txt").read_text().splitlines()
    assert f"ray=={cluster['rayVersion']}" in pins
