"""The cluster files, as far as they can be checked without a cloud."""

import re

import yaml

from tests.support import ROOT

PINS = {line.lower() for line in (ROOT / "constraints.txt").read_text().splitlines()}
RAY_VERSION = next(pin for pin in PINS if pin.startswith("ray==")).removeprefix("ray==")


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


def test_the_cluster_launcher_accepts_cluster_yaml():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load("cluster.yaml"))
    validate_config(config)
    commands = " ".join(command for key, value in config.items() if key.endswith("_commands") for command in value)
    assert "--dashboard-host=127.0.0.1" in commands
    assert not re.search(r"0\.0\.0\.0|nightly|latest", commands + str(config["docker"]))
    assert set(re.findall(r"[\w.-]+==[\d.]+", re.sub(r"\[.*?]", "", commands))) <= PINS
    assert [config["available_node_types"][name]["max_workers"] for name in ("head", "data", "gpu")] == [0, 8, 4]


def test_every_way_to_deploy_pins_the_tested_versions():
    job = load("jobs/rayjob.yaml")["spec"]
    packages = load("jobs/runtime_env.yaml")["pip"]
    assert yaml.safe_load(job["runtimeEnvYAML"])["pip"] == packages
    assert set(packages) <= PINS
    assert all(package in load("cluster.yaml")["setup_commands"][0] for package in packages)
    files = (ROOT / "cluster.yaml").read_text() + (ROOT / "jobs/rayjob.yaml").read_text()
    assert set(re.findall(r"rayproject/ray:([\d.]+)", files)) == {RAY_VERSION} == {job["rayClusterSpec"]["rayVersion"]}
