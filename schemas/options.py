"""The values that options can take, and how they are typed."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

AnswerFormat = Literal["letter", "text", "from-0", "from-1", "flags"]
Dtype = Literal["float32", "bfloat16", "float16"]
Precision = Literal["full", "native"]
Quantize = Literal["nf4"]
#: What can be read of a conversation, or of a run's reply.
ReplyPooling = Literal["prompt-last", "reply-last", "reply-mean", "steps", "tokens"]
PROMPT_LAST: ReplyPooling = "prompt-last"
REPLY_LAST: ReplyPooling = "reply-last"
Pooling = Literal["last", "mean", "choice-last", ReplyPooling]
#: The poolings that keep any number of positions of an example.
POSITION_POOLINGS: tuple[Pooling, ...] = ("steps", "tokens")
Site = Literal["residual", "attention", "mlp", "heads"]
Strategy = Literal["zero-shot", "few-shot", "magic", "repeated", "direct", "likelihood", "verdict"]
Method = Literal["pca", "pca-raw", "pca-pairs", "svm", "logistic", "mean-diff", "ccs"]
#: The default probes wherever knowing is set beside saying. `pca-raw` is the paper's own.
GAP_METHODS: tuple[Method, ...] = ("pca", "svm", "pca-raw")
#: The probes of a trace, with the default first.
TRACE_METHODS = ("logistic", "svm", "mean-diff", "none")
BackendName = Literal["auto", "cpu", "cuml"]
#: What a report can add to the gap.
AnalysisName = Literal["pairs", "umap", "lens", "redundancy", "compare"]
ANALYSES: tuple[AnalysisName, ...] = get_args(AnalysisName)
#: What it adds unless it is told otherwise. UMAP takes over a minute just to compile.
USUAL_ANALYSES: tuple[AnalysisName, ...] = tuple(name for name in ANALYSES if name != "umap")
#: The modules of report/views/ that each declare an analysis, in the order of the page.
VIEWS = ("gap", "trace", "correctness", "probe", *ANALYSES, "ablation", "pca", "steering", "score")
#: The words that options take. In a message, such a word after a flag is read as the flag's value.
VALUES = {"all", "each", "train", "validation", "test", "point", "comma"}
_KINDS = (AnswerFormat, Dtype, Precision, Quantize, Pooling, Site, Strategy, Method, BackendName)
for _kind in _KINDS:
    VALUES.update(get_args(_kind))
FIGURE_FORMATS = ("pdf", "svg", "png")
TABLE_FORMATS = ("csv", "tex")

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_FOLDER = "cogex-demo"

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def as_list(value: object) -> list[str]:
    """Return one value or several as a list of texts."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(item) for item in value]
    return [str(value)]


def words(value: object) -> list[str]:
    """Read a list that is given as one, or as text with commas, or both."""
    return [word.strip() for text in as_list(value) for word in text.split(",")]


def pairs(value: object) -> dict[str, object]:
    """Read a mapping that is given as one, or as texts of the form KEY=VALUE."""
    if isinstance(value, Mapping):
        return dict(value)
    mapping: dict[str, object] = {}
    for text in as_list(value):
        key, equals, item = (part.strip() for part in text.partition("="))
        if not equals:
            raise ValueError(f"It takes pairs joined by `=`, not {text!r}.")
        if key in mapping:
            raise ValueError(f"It names {key!r} twice.")
        mapping[key] = item
    return mapping


def chat_options(value: object) -> dict[str, object]:
    """Read the variables of a chat template. A value that is typed is read as JSON if it can be."""
    if isinstance(value, Mapping):
        return dict(value)
    return {key: _typed_value(str(text)) for key, text in pairs(value).items()}


def _typed_value(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return json.loads(text)
    except ValueError:
        return text


def marker_pair(value: object) -> tuple[str, str]:
    """Read thought markers, given as a pair or as OPEN,CLOSE. Only the opening may be empty."""
    markers = value.split(",") if isinstance(value, str) else as_list(value)
    if len(markers) != 2 or not markers[1].strip():
        raise ValueError("It takes two markers with a comma between, as in '<think>,</think>'.")
    return markers[0].strip(), markers[1].strip()


def token_count(text: str) -> float:
    """Read a number of tokens, such as 700B."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?) ?([kmbt]?)", text.lower())
    if not match:
        raise ValueError(f"{text!r} is no count. Write, for example, 700B, 1.5T or 2e9.")
    return float(match[1]) * _UNITS[match[2]]
