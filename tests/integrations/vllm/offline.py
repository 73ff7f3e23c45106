"""Runs in vLLM's environment: updates an offline ``LLM``, and prints its weights' checksums."""

import json
import sys

from vllm import LLM

if __name__ == "__main__":
    model, url = sys.argv[1:]
    llm = LLM(
        model,
        weight_transfer_config={"backend": "jaxrefit"},
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        kv_cache_memory_bytes=2**27,
        gpu_memory_utilization=0.05,
        compilation_config={"custom_ops": ["none"]},
    )
    llm.init_weight_transfer_engine({"init_info": {"url": url, "frozen": "*.layers.0.*"}})
    results = []
    for version in (1, 2, 0):
        if version == 2:
            llm.collective_rpc("jaxrefit_stage", kwargs={"version": version})
        llm.start_weight_update()
        llm.update_weights({"update_info": {"version": version}})
        llm.finish_weight_update()
        llm.reset_prefix_cache()
        (checksums,) = llm.collective_rpc("compute_weight_checksums")
        (status,) = llm.collective_rpc("jaxrefit_status")
        results.append([version, checksums, status["last_pull"]["anchors"]])
    print("results:", json.dumps(results))
