"""Eight CPU devices, warnings as errors and fixed seeds, for the tests and the doctests."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"

import hypothesis
import jax

import tests.no_cloud  # noqa: F401

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# These import a framework, and are collected only when their make target names them.
collect_ignore = [
    "jaxrefit/integrations/tunix/cluster.py",
    "jaxrefit/integrations/tunix/dist_rl.py",
    "jaxrefit/integrations/tunix/fleet_rollout.py",
    "jaxrefit/integrations/tunix/rollout.py",
    "jaxrefit/integrations/vllm/digest.py",
    "jaxrefit/integrations/vllm/engine.py",
    "jaxrefit/integrations/vllm/hooks.py",
    "jaxrefit/integrations/vllm/host_copy.py",
    "jaxrefit/integrations/vllm/loader.py",
    "jaxrefit/integrations/vllm/sharing.py",
    "tests/integrations/maxtext",
    "tests/integrations/sglang_jax",
    "tests/integrations/tunix",
    "tests/integrations/vllm",
]


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error")
    # Flax 0.12.4, the oldest that is supported, uses names that JAX has deprecated.
    config.addinivalue_line("filterwarnings", r"ignore::DeprecationWarning:flax\..*")
