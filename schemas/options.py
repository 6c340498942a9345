"""The values that options can take. This imports nothing heavy, so that `--help` can use it."""

import re
from typing import Literal, get_args

AnswerFormat = Literal["letter", "text", "from-0", "from-1", "flags"]
Dtype = Literal["float32", "bfloat16", "float16"]
Pooling = Literal["last", "mean"]
Strategy = Literal["zero-shot", "few-shot", "magic", "repeated", "likelihood", "verdict"]
Method = Literal["pca", "pca-raw", "pca-pairs", "svm", "logistic", "mean-diff"]
BackendName = Literal["auto", "cpu", "cuml"]
#: What a report can add to the gap.
Analysis = Literal["pairs", "umap", "lens", "redundancy", "compare"]
ANALYSES: tuple[Analysis, ...] = get_args(Analysis)
FIGURE_FORMATS = ("pdf", "svg", "png")
TABLE_FORMATS = ("csv", "tex")

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_FOLDER = "cogex-demo"

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def token_count(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?) ?([kmbt]?)", text.lower())
    if not match:
        raise ValueError(f"{text!r} is no count. Write, for example, 700B, 1.5T or 2e9.")
    return float(match[1]) * _UNITS[match[2]]
