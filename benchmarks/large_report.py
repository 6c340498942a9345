"""Write the report of 10 checkpoints and 5 datasets, each with 3,000 scored questions.

    python benchmarks/large_report.py FOLDER

The stores are planted, and resumed if they are in the folder. Questions and replies are random
words, which compress worse than real text, and each reply is as long as 64 tokens.
"""

import sys
import time
from pathlib import Path

import numpy as np

import cogex

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import planted

CHECKPOINTS, DATASETS, TRAIN, SCORED = 10, 5, 300, 3000


def main(folder):
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfw"))
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 8))) for _ in range(3000)])

    def text(count):
        return " ".join(words[rng.integers(len(words), size=count)])

    stores = [folder / f"step{i}.zarr" for i in range(CHECKPOINTS)]
    for d in range(DATASETS):
        data = planted.questions(train=TRAIN, test=SCORED, name=f"dataset-{d + 1}")
        worded = (
            q.model_copy(update={"question": text(20), "choices": tuple(text(4) for _ in range(4))})
            for q in data.questions
        )
        data = cogex.QuestionSet(data.name, tuple(worded))
        right = planted.labels(data)[TRAIN:].argmax(1)
        for i, store in enumerate(stores):
            strengths = np.array([0, 0.5, 1]) * (1 + d / 4) * min(i + 1, 6) / 3
            planted.store(store, data, planted.states(data, strengths, seed=i), block_size=1100)
            said = np.where(rng.random(SCORED) < i / 15, right, rng.integers(4, size=SCORED))
            planted.answers(store, data, [f"{pick + 1}.\n{text(45)}" for pick in said])
    start = time.perf_counter()
    cogex.write_report(
        stores,
        folder / "report.html",
        phases=["pretraining"] * 6 + ["SFT"] * 3 + ["RLHF"],
        analyses=["redundancy", "compare"],
        cache=folder / "cache",
    )
    size = (folder / "report.html").stat().st_size
    print(f"{size / 1e6:.1f} MB in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
