"""Write a large synthetic store, and measure the peak memory of the analyses on it.

    python benchmarks/analysis_memory.py big.zarr               # 33 layers of 0.25 GB
    python benchmarks/analysis_memory.py tall.zarr --layers 2   # no layer fits in the limit

A store that is already there is used again. Exits 1 if a command fails or passes the limit.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cogex import Question, QuestionSet
from cogex.cli import main as cli
from cogex.schemas.layout import Column, ModelRecord, Table
from cogex.store.questions import write_questions
from cogex.store.writing import StoreWriter

CHOICES = 4
LIMIT_GB = 2


def write_store(path, gigabytes, layers, width):
    """A random walk through the layers, in which the right choice drifts along one direction."""
    count = math.ceil(gigabytes * 2**30 / (layers * CHOICES * width * 4))
    right = np.random.default_rng(0).integers(CHOICES, size=count)[:, None] == np.arange(CHOICES)
    questions = (
        Question(
            id=f"q{i}",
            split="train" if i < count // 2 else "test",
            question=f"Question {i}?",
            choices=list("abcd"),
            correct=right[i].tolist(),
        )
        for i in range(count)
    )
    name, blocks = "synthetic", max(layers - 1, 1)
    model = ModelRecord(
        name=name, architecture="none", weights=name, dtype="float32", blocks=blocks, width=width
    )
    writer = StoreWriter(path, model)
    write_questions(writer, QuestionSet(name, tuple(questions)))
    sizes = {"layer": layers, "question": count, "choice": CHOICES, "feature": width}
    stored = writer.table(
        Table(
            group=name,
            kind="states",
            model=model.identity,
            rows="question",
            block_size=64,
            sizes=sizes,
            columns={
                "hidden": Column(dtype="float32", dims=tuple(sizes)),
                "layer": Column(dtype="int32", dims=("layer",)),
            },
            layers=range(layers),
            settings={"chat": False, "template": name, "pooling": "last"},
        )
    )
    for block in stored.pending():
        marks = right[stored.table.span(block)]
        states = np.random.default_rng(block).random((layers, *marks.shape, width), np.float32)
        states -= 0.5
        states[1:] += marks[..., None] * np.float32(4 / math.sqrt(width))
        for layer in range(1, layers):
            states[layer] += states[layer - 1]
        stored.write(block, {"hidden": states, "layer": np.arange(layers)})


def measure(command, path, threads):
    """The command's JSON, its peak resident memory in GB, and its seconds."""
    environment = os.environ | ({"DASK_NUM_WORKERS": str(threads)} if threads else {})
    # A child starts with its parent's peak, so the command reports that of its own address space.
    code = (
        "import atexit, pathlib, shutil, sys; from cogex.cli import main; "
        "atexit.register(shutil.copyfile, '/proc/self/status', sys.argv.pop(1)); main()"
    )
    with tempfile.NamedTemporaryFile("r") as status:
        start = time.perf_counter()
        arguments = [sys.executable, "-c", code, status.name, command, str(path), "--json"]
        done = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, check=True)
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return json.loads(done.stdout), peak * 1024 / 1e9, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", type=Path)
    parser.add_argument("--gigabytes", type=float, default=8, help="in GiB")
    parser.add_argument("--layers", type=int, default=33)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--threads", type=int, help="as on a machine with this many cores")
    parser.add_argument("--commands", nargs="*", default=["probe", "redundancy"])
    args = parser.parse_args()
    write_store(args.store, args.gigabytes, args.layers, args.width)
    size = sum(file.stat().st_size for file in args.store.rglob("*") if file.is_file())
    print(f"{args.store}: {size / 1e9:.1f} GB on disk", flush=True)
    peaks = []
    for command in (name for name in args.commands if name in cli.commands):
        result, peak, seconds = measure(command, args.store, args.threads)
        found = f", accuracy {result[0]['accuracy']:.3f}" if command == "probe" else ""
        print(f"cogex {command}: peak {peak:.2f} GB, {seconds:.0f} s{found}", flush=True)
        peaks.append(peak)
    return int(max(peaks, default=0) >= LIMIT_GB)


if __name__ == "__main__":
    sys.exit(main())
