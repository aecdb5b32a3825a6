import gzip
import shlex

import jsonschema
import pytest
import yaml

from helpers import ROOT
from rayvec.cli.parser import given_by, parse
from rayvec.options.resolving import resolve


def strict(schema):
    """Kubernetes drops unknown fields in silence, so here they are errors."""
    if isinstance(schema, dict):
        closed = (
            {"additionalProperties": False}
            if schema.get("type") == "object" and "properties" in schema
            else {}
        )
        return closed | {key: strict(value) for key, value in schema.items()}
    return schema


@pytest.mark.parametrize("name", ["rayjob-cpu.yaml", "rayjob-gpu.yaml"])
def test_manifests_validate(data, name):
    job = yaml.safe_load((ROOT / "deploy" / name).read_text())
    definition = yaml.load(
        gzip.decompress((data / "kuberay/ray.io_rayjobs.yaml.gz").read_bytes()),
        getattr(yaml, "CSafeLoader", yaml.SafeLoader),
    )
    (version,) = [
        v for v in definition["spec"]["versions"] if job["apiVersion"] == f"ray.io/{v['name']}"
    ]
    validator = jsonschema.Draft4Validator(strict(version["schema"]["openAPIV3Schema"]))
    validator.validate(job)

    cluster = job["spec"]["rayClusterSpec"]
    assert cluster["authOptions"]["mode"] == "token"
    parsed = parse(shlex.split(job["spec"]["entrypoint"])[1:])
    options = resolve(given_by(parsed)).cluster
    groups = cluster["workerGroupSpecs"]
    assert any(options.shard_labels.items() <= it.get("labels", {}).items() for it in groups)
    # It starts with its fewest pods, and the run asks for all the others.
    assert cluster["enableInTreeAutoscaling"]
    assert all(group["replicas"] == group["minReplicas"] for group in groups)
    assert options.trainers == sum(group["maxReplicas"] for group in groups)
    # A pod drains for as long as it may live, and keys come from a Secret.
    head, *workers = (it["template"]["spec"] for it in (cluster["headGroupSpec"], *groups))
    for pod in workers:
        variables = {it["name"]: it["value"] for it in pod["containers"][0]["env"]}
        drains = float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 30 <= drains < pod["terminationGracePeriodSeconds"]
    assert all("secretRef" in pod["containers"][0]["envFrom"][0] for pod in (head, *workers))
    hook = head["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1]
    assert (
        f"--follow {job['spec']['jobId']} " in hook and head["terminationGracePeriodSeconds"] > 110
    )
    cluster["workerGroupSpecs"][0]["replica"] = 1
    assert not validator.is_valid(job)
