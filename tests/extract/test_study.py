"""A whole study of a tiny model that is really trained, and what running it again costs."""

import shutil
import sys

import planted
import pytest
import tiny
import torch
import yaml

import cogex
from cogex.extract import loading
from cogex.report.exhibits import exhibits

DATA = planted.questions(train=16, test=10)
PHASES = ["pretraining", "pretraining", "SFT", "RLHF"]
CHECKPOINTS = [
    {"model": f"./epoch{i}", "phase": phase, "tokens": f"{i + 1}M"}
    for i, phase in enumerate(PHASES)
]
STUDY = {
    "checkpoints": CHECKPOINTS,
    "datasets": ["toy.jsonl"],
    "strategies": [{"strategy": "zero-shot", "max_new_tokens": 3}, "likelihood"],
    "analyses": ["compare"],
    "method": ["pca"],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Four checkpoints, of which only the last has a chat template, and a study of them."""
    folder = tmp_path_factory.mktemp("study")
    net, tok = tiny.model(), tiny.tokenizer()
    optimiser = torch.optim.Adam(net.parameters(), lr=0.01)
    for epoch in range(4):
        for question in DATA.questions[4 * epoch : 4 * epoch + 4]:
            text = tiny.prompt_a(question, question.choices[question.correct.index(True)])
            ids = torch.tensor([tiny.encode(tok, f"{text} correct")])
            net(ids, labels=ids).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        net.save_pretrained(folder / f"epoch{epoch}")
        tiny.tokenizer(chat=tiny.CHAT if epoch == 3 else None).save_pretrained(
            folder / f"epoch{epoch}"
        )
    planted.jsonl(folder / "toy.jsonl", DATA)
    with pytest.MonkeyPatch.context() as patch:
        loaded = watch_loads(patch)
        outcome = run(folder)
    return folder, outcome, loaded


def watch_loads(patch):
    loaded, load = [], loading.load_weights
    patch.setattr(
        loading, "load_weights", lambda name, *rest: loaded.append(name[-6:]) or load(name, *rest)
    )
    return loaded


def run(folder, options=None, **changes):
    (folder / "study.yaml").write_text(yaml.safe_dump(STUDY | changes))
    return cogex.run_study(folder / "study.yaml", **options or {})


@pytest.fixture
def again(trained, monkeypatch):
    """The finished study, put back afterwards, and the models that are loaded from now on."""
    folder = trained[0]
    shutil.copytree(folder, kept := folder.with_name("kept"))
    yield folder, watch_loads(monkeypatch)
    shutil.rmtree(folder)
    kept.rename(folder)


def test_every_cross_checkpoint_figure_is_made_with_one_load_and_one_prompt_mode(trained):
    folder, outcome, loaded = trained
    assert (outcome.failures, loaded) == ({}, ["epoch0", "epoch1", "epoch2", "epoch3"])
    drawn = {exhibit.key: len(exhibit.pictures) for exhibit in exhibits(outcome.results)}
    across = ["layers", "knowledge", "expression", "likelihood", "inconsistency", "drift"]
    assert [drawn[key] for key in across] == [1, 1, 1, 1, 1, 2]
    html = outcome.report.read_text(encoding="utf-8")
    assert all(f'<section id="{key}">' in html for key in across)
    assert (outcome.results.comparisons["toy"]["toy"]["head_kl_per_million"][1:] > 0).all()
    assert cogex.open_store(folder / "study/stores/epoch3.zarr")["toy"].attrs["chat"] is False


def test_a_second_run_does_no_model_work_and_no_analysis(again):
    folder, loaded = again
    before = planted.snapshot(folder / "study")
    assert not any(run(folder).missing.values())
    after = planted.snapshot(folder / "study")
    assert after.pop("report.html")[0] == before.pop("report.html")[0]
    assert (loaded, after) == ([], before)


def test_a_strategy_can_ask_one_checkpoint_through_its_chat_template(again):
    folder, loaded = again
    plain = STUDY["strategies"][0]
    both = [plain | {"chat": False}, plain | {"chat": True, "checkpoints": "epoch3"}]
    for _ in range(2):
        assert not run(folder, strategies=both).failures
    assert loaded == ["epoch3"]
    runs = cogex.open_store(folder / "study/stores/epoch3.zarr")["toy/answers"]
    assert "<|bot|>" in runs["zero-shot_max-new-tokens-3_chat"]["prompt"].values[0, 0]
    assert "<|bot|>" not in runs["zero-shot_max-new-tokens-3"]["prompt"].values[0, 0]


def test_additions_cost_only_themselves_and_a_failure_loses_no_other(again, cli):
    folder, loaded = again
    tiny.save(folder / "epoch4", seed=4)
    more = {
        "checkpoints": [{"model": "./absent"}, *CHECKPOINTS[2:], "./epoch4"],
        "strategies": [*STUDY["strategies"], {"strategy": "verdict", "checkpoints": "epoch2"}],
        "ablations": [{"drop": "each", "checkpoints": "epoch2"}],
        "analyses": ["pairs", "lens", "redundancy"],
    }
    planned = run(folder, {"dry_run": True}, **more).missing
    assert planned["epoch2"] == ["toy/answers/verdict", "toy/ablations/drop-each"]
    assert (planned["epoch3"], loaded) == ([], [])
    result = cli("run", folder / "study.yaml")
    assert (result.exit_code, loaded) == (1, ["epoch2", "epoch4"])
    assert "absent: There is no model folder" in result.stderr
    html = (folder / "study/report.html").read_text(encoding="utf-8")
    assert "absent is missing or incomplete" in html
    assert all(f'<section id="{key}">' in html for key in ("verdicts", "lens", "ablations"))


def test_a_laptop_needs_neither_torch_nor_the_models_nor_the_data(again, monkeypatch):
    folder, _ = again
    for path in [*folder.glob("epoch*"), folder / "study/cache"]:
        shutil.rmtree(path)
    (folder / "toy.jsonl").unlink()
    for name in [name for name in sys.modules if name.startswith("cogex.extract")]:
        monkeypatch.setitem(sys.modules, name, None)
    outcome = run(folder, method=["mean-diff"])
    assert (outcome.failures, len(outcome.results.measured)) == ({}, 4)


def test_what_has_changed_under_a_finished_store_is_refused(again):
    folder, _ = again
    one = {"checkpoints": CHECKPOINTS[:1]}
    for change, cause in (
        ({"extract": {"template": "{question} {choice}"}}, "template"),
        ({"extract": {"layers": [-1]}}, "layers"),
        ({"chat": True}, "chat"),
        ({"datasets": [{"data": "toy.jsonl", "limit": 9}]}, "other questions"),
        ({"checkpoints": [{"model": "./epoch1", "name": "epoch0"}]}, "model 'epoch0'"),
    ):
        outcome = run(folder, **one | change)
        assert cause in outcome.failures["epoch0"]
        assert outcome.report is None
    tiny.save(folder / "epoch0", seed=9)
    assert "weights" in run(folder, **one).failures["epoch0"]


def test_mend_redoes_a_damaged_block(again):
    folder, _ = again
    shard = folder / "study/stores/epoch0.zarr/toy/hidden/c/0/0/0/0"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1])
    run(folder, {"mend": True}, checkpoints=CHECKPOINTS[:1])
    assert shard.read_bytes() == whole
