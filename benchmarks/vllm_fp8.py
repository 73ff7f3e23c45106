"""The pause of a block-wise fp8 server that follows a float trainer, beside a whole reload.

Two servers run side by side. One has the jaxrefit backend, and must hold the trainer's codes and
scales after each step. The other runs vLLM's ``reload_weights`` on files in the page cache.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import jaxrefit as jr
from benchmarks.vllm import pause_to_update, stage
from tests.integrations.vllm import tiny, trainer
from tests.integrations.vllm.serving import Server


def config_of(width: int) -> dict[str, object]:
    """Eight layers. Qwen3-0.6B has a width of 1,024, and Qwen3-1.7B one of 2,048."""
    return tiny.DENSE | {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 8,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 64,
    }


def pause_to_reload(server: Server) -> float:
    started = time.perf_counter()
    server.call("/pause?mode=keep", {})
    server.call("/collective_rpc", {"method": "reload_weights"})
    server.call("/resume", {})
    return time.perf_counter() - started


def measure(width: int, num_steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        model = root / "model"
        steps = trainer.train_for_fp8(model, config_of(width), num_steps)
        with jr.Publisher(root / "store", export=jr.export.quantize_like(model)) as publisher:
            _, *reports = [publisher.publish(floats) for floats in steps]
        with (
            Server(model, root / "theirs.log", *tiny.OPTIONS, backend="sparse_disk") as theirs,
            Server(model, root / "ours.log", *tiny.OPTIONS) as ours,
            jr.HostSubscriber(root / "store") as subscriber,
        ):
            ours.call("/init_weight_transfer_engine", {"init_info": {"url": str(root / "store")}})
            pause_to_update(ours, 0)
            pause_to_reload(theirs)
            print("| step | changed | whole reload, ms | jaxrefit pause, ms |\n|---|---|---|---|")
            reloads = []
            pauses = []
            for report in reports:
                stage(ours, report.version)
                reloads.append(pause_to_reload(theirs))
                pauses.append(pause_to_update(ours, report.version, confirm=True))
                wrong = ours.wrong_parameters(subscriber.pull(report.version))
                assert not wrong, wrong
                times = f"{1000 * reloads[-1]:.0f} | {1000 * pauses[-1]:.0f}"
                print(f"| {report.version} | {report.changed / report.total:.3%} | {times} |")
    ratio = statistics.median(pauses) / statistics.median(reloads)
    size = f"{reports[0].dense_bytes / 1e6:.0f} MB"
    print(f"\nAt {size}, jaxrefit takes {ratio:.2f} of the median pause of a whole reload.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--widths", type=int, nargs="+", default=[1024, 2048])
    arguments = parser.parse_args()
    for width in arguments.widths:
        measure(width, arguments.steps)


if __name__ == "__main__":
    main()
