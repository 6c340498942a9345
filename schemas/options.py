"""The values that options can take. This imports nothing heavy, so that `--help` can use it."""

from typing import Literal

Dtype = Literal["float32", "bfloat16", "float16"]
Pooling = Literal["last", "mean"]
Strategy = Literal["zero-shot", "few-shot", "magic", "repeated", "likelihood", "verdict"]
Method = Literal["pca", "pca-raw", "pca-pairs", "svm", "logistic", "mean-diff"]
BackendName = Literal["auto", "cpu", "cuml"]

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_FOLDER = "cogex-demo"
