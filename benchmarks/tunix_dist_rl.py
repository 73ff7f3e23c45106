"""The bytes of a round of Tunix's ``dist_rl`` through a store, beside a dense sync's.

A trainer worker takes Adam steps of 1e-6 on random tokens, with a random Qwen3 of 5 million
weights. The run fails if a rollout worker ever has other bits than the trainer's in bfloat16.
"""

import statistics
import tempfile

import jax

import tests.no_cloud  # noqa: F401

STEPS = 8


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    from tunix.models.qwen3.model import ModelConfig

    from tests.integrations.tunix.test_dist_rl import Run, params, rounded
    from tests.support import assert_same_bits

    config = ModelConfig(4, 2048, 256, 1024, 4, 64, 4, 10_000, 1e-6)
    reports = []
    with tempfile.TemporaryDirectory() as url:
        run = Run(url, [url] * 2, config=config, learning_rate=1e-6)
        with run.running():
            for _ in range(STEPS):
                run.step()
                run.sync()
                expected = params(rounded(run.trainer.model))
                for sampler in run.samplers:
                    assert_same_bits(params(sampler.transformer), expected)
                reports.append(run.trainer.report)
    deltas = reports[1:]
    print(f"All {STEPS} rounds were bit-identical. Medians of the deltas:")
    print(f"  changed      {statistics.median(x.changed / x.total for x in deltas):.2%}")
    print(f"  wire bytes   {statistics.median(x.wire_bytes for x in deltas):,}")
    print(f"  dense bytes  {deltas[0].dense_bytes:,}")


if __name__ == "__main__":
    main()
