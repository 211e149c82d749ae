"""The cluster files, as far as they can be checked without a cloud."""

import re
import shlex
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = {
    canonicalize_name(name): version
    for name, version in re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text())
}
PAGE = (ROOT / "docs/reference/clusters.md").read_text()
CLUSTER, JOB = load("cluster.yaml"), load("jobs/rayjob.yaml")["spec"]
NODES = {name: node["node_config"] for name, node in CLUSTER["available_node_types"].items()}
KUBERAY = JOB["rayClusterSpec"]
ENVIRONMENTS = {"rayjob": yaml.safe_load(JOB["runtimeEnvYAML"]), "runtime_env": load("jobs/runtime_env.yaml")}
PACKAGES = {name: environment["pip"] for name, environment in ENVIRONMENTS.items()}
PACKAGES["cluster"] = shlex.split(CLUSTER["setup_commands"][0].removeprefix("pip install"))


@pytest.mark.parametrize("name", PACKAGES)
def test_every_way_to_deploy_installs_the_projects_dependencies_at_the_tested_versions(name):
    expected = []
    for needed in map(Requirement, PROJECT["dependencies"]):
        version = PINS[canonicalize_name(needed.name)]
        assert version in needed.specifier
        expected.append(Requirement(f"{needed.name}[{','.join(needed.extras)}]=={version}"))
    assert sorted(map(str, map(Requirement, PACKAGES[name]))) == sorted(map(str, expected))


def test_the_images_have_the_tested_ray():
    files = (ROOT / "cluster.yaml").read_text() + (ROOT / "jobs/rayjob.yaml").read_text()
    assert set(re.findall(r"rayproject/ray:([\d.]+)", files)) == {PINS["ray"]} == {KUBERAY["rayVersion"]}


def test_the_cluster_launcher_accepts_cluster_yaml():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load("cluster.yaml"))
    validate_config(config)
    commands = " ".join(command for key, value in config.items() if key.endswith("_commands") for command in value)
    assert "--dashboard-host=127.0.0.1" in commands
    assert not re.search(r"0\.0\.0\.0|nightly|latest", commands + str(config["docker"]))
    assert f"boto3=={PINS['boto3']}" in commands
    assert [config["available_node_types"][name]["max_workers"] for name in ("head", "data", "gpu")] == [0, 8, 4]


def test_every_aws_node_has_a_profile_that_the_manual_describes_and_only_the_head_may_start_nodes():
    described = re.findall(r"(?m)^\| `(raypipe-\w+)` \|(.*)", PAGE)
    may_start_nodes = {profile: "iam:PassRole" in rights for profile, rights in described}
    found = {name: may_start_nodes[node["IamInstanceProfile"]["Name"]] for name, node in NODES.items()}
    assert found == {"head": True, "data": False, "gpu": False}


def test_no_aws_node_is_left_with_the_launchers_old_image():
    assert [name for name, node in NODES.items() if "nvidia-driver" not in node.get("ImageId", "")] == []


def test_aws_containers_may_open_many_files_and_leave_shared_memory_to_the_launcher():
    options = " ".join(CLUSTER["docker"]["run_options"])
    assert "--ulimit nofile=65536" in options
    assert "--shm-size" not in options


def test_both_clusters_have_a_token_no_cpus_on_the_head_and_no_usage_statistics():
    assert CLUSTER["auth_mode"] == KUBERAY["authOptions"]["mode"] == "token"
    assert CLUSTER["available_node_types"]["head"]["resources"] == {"CPU": 0}
    assert "--disable-usage-stats" in CLUSTER["head_start_ray_commands"][-1]
    assert KUBERAY["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0", "disable-usage-stats": "true"}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_ray_accepts_an_environment_and_gives_it_longer_than_usual_to_install(name):
    from ray.runtime_env import RuntimeEnv, RuntimeEnvConfig

    seconds = RuntimeEnv(**ENVIRONMENTS[name])["config"]["setup_timeout_seconds"]
    assert seconds > RuntimeEnvConfig()["setup_timeout_seconds"]


def test_kuberay_waits_for_the_packages_and_keeps_idle_pods_as_long_as_aws_keeps_nodes():
    [head] = KUBERAY["headGroupSpec"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable["value"] for variable in head["env"]}
    assert int(variables["RAY_JOB_START_TIMEOUT_SECONDS"]) > ENVIRONMENTS["rayjob"]["config"]["setup_timeout_seconds"]
    assert KUBERAY["autoscalerOptions"]["idleTimeoutSeconds"] == 60 * CLUSTER["idle_timeout_minutes"]


def test_only_pods_with_gpus_may_go_to_nodes_that_are_kept_for_them():
    for group in KUBERAY["headGroupSpec"], *KUBERAY["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        tolerated = {toleration["key"] for toleration in pod.get("tolerations", [])}
        assert tolerated == pod["containers"][0]["resources"]["limits"].keys() & {"nvidia.com/gpu"}


def test_a_job_that_loses_its_cluster_has_a_checkpoint_to_go_on_from():
    [submitted] = re.findall(r"python jobs/train.py .*", PAGE)
    assert "--checkpoint-every" in shlex.split(submitted)
    assert "--checkpoint-every" in shlex.split(JOB["entrypoint"])
    assert JOB["backoffLimit"] > 0
