import re
import tomllib
from pathlib import Path

import yaml
from ray.autoscaler._private.util import validate_config

ROOT = Path(__file__).parents[2]

# From KubeRay's API reference for ray.io/v1.
DOCUMENTED = {
    "job": "activeDeadlineSeconds backoffLimit rayClusterSpec submitterPodTemplate metadata clusterSelector "
    "submitterConfig managedBy entrypoint runtimeEnvYAML jobId submissionMode entrypointResources entrypointNumCpus "
    "entrypointNumGpus ttlSecondsAfterFinished shutdownAfterJobFinishes suspend",
    "cluster": "suspend autoscalerOptions headServiceAnnotations enableInTreeAutoscaling headGroupSpec rayVersion "
    "workerGroupSpecs",
    "head": "template headService enableIngress rayStartParams serviceType",
    "workers": "suspend groupName replicas minReplicas maxReplicas idleTimeoutSeconds rayStartParams template "
    "scaleStrategy numOfHosts",
}


def test_the_launcher_file_meets_rays_schema_and_opens_no_port():
    config = yaml.safe_load((ROOT / "infra/aws.yaml").read_text())
    validate_config(config)
    assert "security_group" not in config["provider"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


def test_the_rayjob_uses_documented_fields_and_the_images_ray():
    job, policy = yaml.safe_load_all((ROOT / "infra/rayjob.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    groups = [("head", cluster["headGroupSpec"]), *(("workers", each) for each in cluster["workerGroupSpecs"])]
    for kind, fields in [("job", job["spec"]), ("cluster", cluster), *groups]:
        assert set(fields) <= set(DOCUMENTED[kind].split())
    for _, group in groups:
        assert group["template"]["metadata"]["labels"] == policy["spec"]["podSelector"]["matchLabels"]
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert (ROOT / re.search(r"jobs/\S+", job["spec"]["entrypoint"])[0]).exists()


def test_the_runtime_environment_names_this_versions_wheel():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    wheel, *_ = yaml.safe_load((ROOT / "jobs/runtime-env.yaml").read_text())["pip"]
    assert wheel.endswith(f"/quintain-{version}-py3-none-any.whl")
