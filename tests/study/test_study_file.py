import re
from pathlib import Path

import planted
import pytest

from cogex import load_catalog, run_study
from cogex.study.study_file import read_study

EXAMPLES = Path(__file__).parents[2] / "examples"
BASE = "checkpoints: [./model]\ndatasets: [toy.jsonl]\n"
NESTED = "k0: &k0 [a, b]\n" + "".join(
    f"k{i + 1}: &k{i + 1} [{', '.join([f'*k{i}'] * 9)}]\n" for i in range(12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("datasets: [toy.jsonl]", "checkpoints: this key is needed"),
        (BASE + "stratgies: []", "stratgies: there is no such key. Did you mean `strategies`?"),
        (BASE + "strategies: [zero-shot, oneshot]", "strategies[1].strategy: input should be"),
        (
            BASE + "strategies: [{strategy: magic, shots: 3}]",
            "strategies[0]: `shots` has no effect",
        ),
        (BASE + "strategies: [{strategy: magic, top_p: 3}]", "strategies[0]: `top_p` cannot be 3"),
        (BASE + "strategies: [{strategy: magic, datasets: arc}]", "strategies[0].datasets: 'arc'"),
        (BASE + "strategies: [{strategy: magic, name: a/b}]", "strategies[0].name: "),
        (
            BASE + "strategies: [{strategy: magic, name: x}, {strategy: magic, name: x, seed: 1}]",
            "strategies[1]: its run of toy is named 'x', and so is that of strategies[0], which "
            "differs in seed.",
        ),
        (
            BASE + "strategies: [zero-shot]\ntrace: {strategy: magic, name: zero-shot}",
            "trace[0]: its run of toy is named 'zero-shot', and so is that of strategies[0]",
        ),
        (BASE + "trace: {strategy: magic, name: direct}", "one of the default strategies"),
        (
            BASE + "strategies: [{strategy: direct, name: magic}, {strategy: magic, chat: true}]",
            "strategies[1]: its run of toy is named 'magic'",
        ),
        (BASE + "strategies: [magic, {strategy: magic, name: Magic}]", "differs only in case"),
        (
            BASE + "baseline: zeroshot",
            "baseline: 'zeroshot' is no run of model on toy. Its runs are: direct, likelihood, "
            "zero-shot.",
        ),
        (
            "checkpoints: [./a, ./b]\ndatasets: [toy.jsonl]\nbaseline: magic\n"
            "strategies: [direct, {strategy: magic, checkpoints: a}]",
            "baseline: 'magic' is no run of b on toy. Its runs are: direct.",
        ),
        (BASE + "ablations: [{drop: 0}]", "ablations[0].drop: `drop`"),
        (BASE + "extract: {template: '{question}'}", "extract.template: "),
        (BASE + "datasets: [other.jsonl]", "line 3: 'datasets' is given twice"),
        (BASE + "focus: [", "line 3"),
        ("checkpoints: [a/x, b/X]\ndatasets: [toy.jsonl]", "checkpoints[1].name: 'X' is taken"),
        ("checkpoints: [{model: a, tokens: many}]\ndatasets: [a]", "checkpoints[0].tokens: "),
        ("checkpoints: [{model: a, name: ../up}]\ndatasets: [a]", "checkpoints[0].name: "),
        ("checkpoints: [a]\ndatasets: [{data: a, limit: -1}]", "datasets[0].limit: "),
        ("checkpoints: [./a]\ndatasets: [toy.jsonl, ./lost.csv]", "datasets[1] (lost): "),
        (
            "checkpoints: [./a]\ndatasets: [facts.jsonl]\nstrategies: [zero-shot]",
            "strategies: facts holds statements",
        ),
        (BASE + "extract: {layers: 4-x}", "extract.layers: '4-x' is no layer"),
        (BASE + "title: &loop [*loop]", "once its aliases are written out"),
        (BASE + NESTED, "once its aliases are written out"),
        ("- a", "must hold the keys"),
    ],
)
def test_a_fault_is_named_by_its_key_before_any_work(text, message, cli, tmp_path):
    planted.jsonl(tmp_path / "toy.jsonl", planted.questions())
    planted.jsonl(tmp_path / "facts.jsonl", planted.questions(counts=(1,)))
    (tmp_path / "study.yaml").write_text(text)
    result = cli("run", tmp_path / "study.yaml")
    assert result.exit_code == 1
    assert message in result.stderr
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("strategy", "baseline"),
    [
        ("repeated", "repeated/majority"),
        ("{strategy: magic, chat: true}", "magic"),
        ("{strategy: magic, chat: true}", "magic_chat"),
    ],
)
def test_a_baseline_may_be_a_measure_or_have_a_name_that_depends_on_chat(
    strategy, baseline, tmp_path
):
    planted.jsonl(tmp_path / "toy.jsonl", planted.questions())
    (tmp_path / "study.yaml").write_text(f"{BASE}strategies: [{strategy}]\nbaseline: {baseline}")
    outcome = run_study(tmp_path / "study.yaml", dry_run=True)
    assert list(outcome.missing) == ["model"]


def test_entries_share_a_name_if_they_agree_or_never_meet_in_a_store(tmp_path):
    planted.jsonl(tmp_path / "toy.jsonl", planted.questions())
    (tmp_path / "study.yaml").write_text(
        """
        checkpoints: [./a, ./b]
        datasets: [toy.jsonl]
        chat: false
        strategies:
          - {strategy: magic, name: long, max_new_tokens: 9, checkpoints: [a]}
          - {strategy: magic, name: long, max_new_tokens: 99, checkpoints: [b]}
        trace: {strategy: magic, name: long, max_new_tokens: 9, checkpoints: [a]}
        """
    )
    outcome = run_study(tmp_path / "study.yaml", dry_run=True)
    assert outcome.missing == {name: ["toy", "toy/answers/long"] for name in "ab"}


def test_names_and_token_counts_have_short_forms(tmp_path):
    (tmp_path / "study.yaml").write_text(
        "checkpoints: [lab/a, {model: lab/a, revision: step1, tokens: 2.4T},\n"
        "  {model: b, tokens: 1e6}]\n"
        "datasets: [arc-easy, data/mine.jsonl.gz]"
    )
    study = read_study(tmp_path / "study.yaml")
    assert {c.name: c.tokens for c in study.checkpoints} == {"a": None, "a@step1": 2.4e12, "b": 1e6}
    assert [dataset.name for dataset in study.datasets] == ["arc-easy", "mine"]


@pytest.mark.parametrize(
    ("text", "layers"),
    [("0,4,8", (0, 4, 8)), ("4", (4,)), ("2-4, -1", (2, 3, 4, -1)), ("[0, 2-3]", (0, 2, 3))],
)
def test_lists_can_be_written_as_on_the_command_line(text, layers, tmp_path):
    (tmp_path / "study.yaml").write_text(
        "checkpoints: [a]\nmethod: pca,mean-diff\nanalyses: none\n"
        f"datasets:\n  - data: b\n    limit: train=5,test=7\nextract:\n  layers: {text}\n"
    )
    study = read_study(tmp_path / "study.yaml")
    assert (study.extract.layers, study.method, study.analyses) == (
        layers,
        ("pca", "mean-diff"),
        (),
    )
    assert study.datasets[0].limit == {"train": 5, "test": 7}


def test_a_folder_that_outranks_a_benchmarks_name_is_said_to(cli, tmp_path):
    (tmp_path / "arc-easy").mkdir()
    planted.jsonl(tmp_path / "arc-easy/all.jsonl", planted.questions())
    (tmp_path / "study.yaml").write_text("checkpoints: [a/b]\ndatasets: [arc-easy]\n")
    result = cli("run", tmp_path / "study.yaml", "--dry-run")
    assert result.exit_code == 0
    assert re.search(r"arc-easy.*catalog", result.stderr)


def test_the_examples_are_valid():
    assert {d.data for d in read_study(EXAMPLES / "paper.yaml").datasets} <= set(load_catalog())
    assert {d.data for d in read_study(EXAMPLES / "small.yaml").datasets} <= set(load_catalog())
