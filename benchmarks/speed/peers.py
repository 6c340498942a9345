"""Other tools, run by the Python of their own environment: peers.py TOOL JOB.json OUT.npz

Each loads the model and warms up before it is timed. Each gets the baseline's sorted batches and
no gradients, and keeps only the blocks' outputs, short of the head where it can stop there.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import plain
import torch
from transformers import AutoTokenizer


def nnsight(name, device, budget):
    from nnsight import TransformersModel

    model = TransformersModel(
        name, task="text-generation", device=device, dtype=torch.float32, dispatch=True
    )

    def read(ids, last):
        kept = []
        with model.trace(input_ids=ids, use_cache=False) as tracer:
            for block in model.model.layers:
                kept.append(block.output[last])
            tracer.stop()
        return torch.stack(kept)

    return lambda texts: plain.each_batch(plain.encode(model.tokenizer, texts), budget, read)


def transformer_lens(name, device, budget):
    from transformer_lens import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device=device, dtype=torch.float32)
    tokenizer, count = AutoTokenizer.from_pretrained(name), model.cfg.n_layers

    def read(ids, last):
        kept = []

        def keep(state, hook):
            kept.append(state[last])

        hooks = [(f"blocks.{i}.hook_out", keep) for i in range(count)]
        model.run_with_hooks(ids, fwd_hooks=hooks, stop_at_layer=count)
        return torch.stack(kept)

    return lambda texts: plain.each_batch(plain.encode(tokenizer, texts), budget, read)


def lmprobe(name, device, budget):
    """Its local back end, without its disk cache. It takes text, and always runs the head."""
    from lmprobe.extraction import ActivationExtractor

    extractor = ActivationExtractor(name, device, "all", backend="local", dtype=torch.float32)
    tokenizer, layers = extractor.tokenizer, extractor.layer_indices
    tokenizer.padding_side = "right"

    def read(ids, last):
        texts = [tokenizer.decode(row[: end + 1]) for row, end in zip(ids, last[1], strict=True)]
        states, _ = extractor.extract_batch(texts, layers)
        return states[last].unflatten(1, (len(layers), -1)).transpose(0, 1)

    return lambda texts: plain.each_batch(plain.encode(tokenizer, texts), budget, read)


def harness(name, device, budget):
    """Only its scoring of (context, continuation) pairs: no task is built."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(name, device=device, dtype="float32", batch_size=budget // 32)

    def score(pairs):
        requests = [Instance("loglikelihood", {}, tuple(pair), 0) for pair in pairs]
        return np.array([total for total, _ in model.loglikelihood(requests, disable_tqdm=True)])

    return score


TOOLS = {
    "nnsight": nnsight,
    "TransformerLens": transformer_lens,
    "lmprobe": lmprobe,
    "lm-evaluation-harness": harness,
}

if __name__ == "__main__":
    tool, job, out = sys.argv[1:]
    job = json.loads(Path(job).read_text())
    run = TOOLS[tool](job["model"], job["device"], job["budget"])
    run(job["work"][:8])
    start = time.perf_counter()
    result = run(job["work"])
    np.savez(out, seconds=time.perf_counter() - start, result=result)
