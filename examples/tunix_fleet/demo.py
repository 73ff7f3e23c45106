"""Trains with train.py on two real vLLM servers, on loopback, and checks every step.

One server is killed and comes back. Then the trainer is killed, and resumes from its checkpoint.
Run it with `make demo-fleet`.
"""

import argparse
import contextlib
import multiprocessing
import re
import shutil
import tempfile
import urllib.request
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers

import jaxrefit as jr
import tests.no_cloud  # noqa: F401
from tests.integrations.vllm import serving, tiny

STEPS = 16
KILL_SERVER_AT = 3
SERVER_RETURNS_AT = 6
KILL_TRAINER_AT = 10

# For the mean difference of the log-probabilities. vLLM computes in bfloat16, the actor in float32.
TOLERANCE = 0.02
WORDS = ["count", "for", "me", "pick", "a", "number", "how", "many", "roll", "the", "dice"]


def save_model(directory: Path) -> None:
    config = tiny.DENSE | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    config["vocab_size"] = 64
    weights = tiny.weights_of(config)
    for layer in range(config["num_hidden_layers"]):
        for name in ("q_norm", "k_norm"):
            ones = np.ones(config["head_dim"], tiny.BF16)
            weights[f"model.layers.{layer}.self_attn.{name}.weight"] = ones
    jr.checkpoint.save_hf(directory, weights, config=config)

    words = ["<pad>", "<unk>", "<eos>", *WORDS, *map(str, range(16))]
    words += [f"word{n}" for n in range(len(words), config["vocab_size"])]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>"
    ).save_pretrained(directory)


class Server:
    """A vLLM server that can be killed, and started again at the same address."""

    def __init__(self, model: Path, log: Path, stack: contextlib.ExitStack) -> None:
        self._arguments = (model, log, "--logprobs-mode=processed_logprobs")
        self._port = serving.free_port()
        self._stack = stack
        self.start()

    def start(self) -> None:
        self.process = serving.Server(*self._arguments, port=self._port)
        self._stack.callback(self.process.stop)
        self._counted = 0
        self.is_up = False

    def wait_until_up(self) -> None:
        self.process.__enter__()
        self.is_up = True

    def wait_for_version(self, version: int) -> None:
        def holds_it() -> bool:
            return all(x["version"] == version and not x["updating"] for x in self.process.status())

        serving.wait_until(holds_it, 300)

    def new_samples(self) -> int:
        """By vLLM's own count, since the last call."""
        with urllib.request.urlopen(f"{self.process.address}/metrics", timeout=60) as response:
            text = response.read().decode()
        counts = re.findall(r"^vllm:request_success_total\S* (\S+)$", text, re.MULTILINE)
        new = int(sum(map(float, counts))) - self._counted
        self._counted += new
        return new


def run_trainer(options: argparse.Namespace, demo: Connection) -> None:
    from examples.tunix_fleet import checked  # Only this process needs Tunix.

    checked.run(options, demo)


@contextlib.contextmanager
def trainer(options: argparse.Namespace) -> Iterator[Connection]:
    """A trainer in a process of its own, which is killed if it has not ended with the block."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_trainer, args=(options, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def check_step(row: dict[str, Any], servers: list[Server], trainer: Connection) -> None:
    up = [server for server in servers if server.is_up]
    for server in up:
        server.wait_for_version(row["version"])
    trainer.send([server.process.address for server in up])
    wrong = trainer.recv()
    row["samples"] = [server.new_samples() if server.is_up else 0 for server in servers]
    earlier = "" if row["earlier"] is None else f"{row['earlier']:.4f}"
    print(
        f"{row['step']:4} {row['version']:8} {row['bytes']:10,} {row['samples']!s:>9} "
        f"{row['reward']:7.3f} {row['difference']:11.4f} {earlier:>16}",
        flush=True,
    )
    if any(wrong.values()):
        raise SystemExit(f"These parameters lack the trainer's bits: {wrong}")


def run(options: argparse.Namespace, servers: list[Server]) -> list[dict[str, Any]]:
    rows = []
    victim = servers[1]
    print("step  version      bytes   samples  reward  difference  with step before")
    with trainer(options) as connection:
        while not rows or rows[-1]["step"] < KILL_TRAINER_AT:
            row = connection.recv()
            rows.append(row)
            if row["step"] == SERVER_RETURNS_AT:
                victim.wait_until_up()
                print("The second server is back, with the weights of its checkpoint.")
            check_step(row, servers, connection)
            if row["step"] == KILL_SERVER_AT:
                print("The second server is killed.")
                victim.process.stop()
                victim.start()
            connection.send("go on")

    print("The trainer is killed, and resumes from its checkpoint.")
    with trainer(options) as connection:
        for row in iter(connection.recv, None):
            rows.append(row)
            check_step(row, servers, connection)
            connection.send("go on")
    return rows


def check_run(rows: list[dict[str, Any]], store: Path) -> None:
    resumed = rows[KILL_TRAINER_AT + 1]
    if not 0 < resumed["step"] <= KILL_TRAINER_AT + 1 or rows[-1]["step"] != STEPS - 1:
        raise SystemExit("The trainer did not resume from a checkpoint, and finish.")
    if not all(any(row["samples"][n] for row in rows[SERVER_RETURNS_AT + 1 :]) for n in (0, 1)):
        raise SystemExit("A server got no more requests.")
    with jr.HostSubscriber(store) as subscriber:
        for row in rows:
            subscriber.pull(version=row["version"])
            if subscriber.metadata != {"step": row["step"]}:
                raise SystemExit(f"Version {row['version']} says {subscriber.metadata}.")
    if not all(row["difference"] <= TOLERANCE for row in rows):
        raise SystemExit(f"The log-probabilities differ by more than {TOLERANCE}.")
    if any(row["earlier"] is not None and row["earlier"] <= TOLERANCE for row in rows):
        raise SystemExit("The weights of the step before pass too, so the check shows nothing.")
    first = np.mean([row["reward"] for row in rows[:3]])
    last = np.mean([row["reward"] for row in rows[-3:]])
    if last < first + 0.2:
        raise SystemExit(f"The reward went from {first:.2f} to only {last:.2f}.")
    print(f"The reward rose from {first:.2f} to {last:.2f}.")
    print("At every step the live servers held the trainer's bits, and their log-probabilities")
    print(f"were within {TOLERANCE} of its own. The weights of the step before were not.")


def main() -> None:
    root = Path(tempfile.mkdtemp(prefix="jaxrefit-demo-"))
    print(f"The servers' logs are in {root}, which is removed if all goes well.")
    with contextlib.ExitStack() as stack:
        save_model(root / "model")
        print("Starting two vLLM servers, which takes a minute or two.", flush=True)
        servers = [Server(root / "model", root / f"{n}.log", stack) for n in range(2)]
        for server in servers:
            server.wait_until_up()
        options = argparse.Namespace(
            model=root / "model",
            store=str(root / "store"),
            servers=[server.process.address for server in servers],
            checkpoints=root / "checkpoints",
            steps=STEPS,
        )
        check_run(run(options, servers), root / "store")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
