"""A whole study of a tiny model that is really trained, and what running it again costs."""

import importlib
import shutil
import sys

import peft
import planted
import pytest
import tiny
import torch
import transformers
import yaml

import cogex
from cogex.extract.model.weights import loading
from cogex.report.html.contents import sections
from cogex.schemas.errors import StoreMismatchError

pytestmark = pytest.mark.slow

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

    def watched(source, *rest):
        loaded.append(source.name[-6:])
        return load(source, *rest)

    patch.setattr(loading, "load_weights", watched)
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
    drawn = {section.key: len(section.pictures) for section in sections(outcome.results)}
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
    assert (loaded, after.keys()) == ([], before.keys())
    for name, (content, time) in before.items():
        assert after[name][0] == content, name
        # The cache marks each entry that it uses, and the report is written again.
        assert after[name][1] == time or not name.startswith("stores/")


@pytest.mark.usefixtures("unrendered")
def test_a_strategy_can_ask_one_checkpoint_through_its_chat_template(again):
    folder, loaded = again
    plain = STUDY["strategies"][0]
    both = [plain | {"chat": False}, plain | {"chat": True, "checkpoints": "epoch3"}]
    for _ in range(2):
        assert not run(folder, checkpoints=CHECKPOINTS[2:], strategies=both).failures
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


def forbid_model_work(monkeypatch):
    """Make all that needs torch fail to import, as it does where torch is not installed."""
    for name in list(sys.modules):
        if name.startswith("cogex.extract."):
            monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.usefixtures("unrendered")
def test_a_study_that_lacks_the_cheap_runs_is_reported_without_its_model(again, monkeypatch):
    folder, _ = again
    one = {"checkpoints": CHECKPOINTS[:1]}
    cogex.copy_store(
        folder / "study/stores/epoch0.zarr", store := folder / "old/stores/epoch0.zarr"
    )
    cogex.answer(folder / "epoch0", store, strategy="zero-shot", name="zero-shot", max_new_tokens=1)
    shutil.rmtree(folder / "epoch0")
    forbid_model_work(monkeypatch)
    outcome = run(folder, {"output": folder / "old"}, **one, strategies=None)
    assert (outcome.failures, outcome.missing) == ({}, {"epoch0": ["toy/answers/direct"]})
    assert any("toy/answers/direct" in note for note in outcome.results.notes)


@pytest.mark.usefixtures("unrendered")
def test_a_laptop_needs_neither_torch_nor_the_models_nor_the_data(again, monkeypatch):
    folder, _ = again
    for path in [*folder.glob("epoch*"), folder / "study/cache"]:
        shutil.rmtree(path)
    (folder / "toy.jsonl").unlink()
    forbid_model_work(monkeypatch)
    outcome = run(folder, method=["mean-diff"])
    assert (outcome.failures, len(outcome.results.measured)) == ({}, 4)
    assert sum("could not be checked" in note for note in outcome.results.notes) == 4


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


def check(folder, checkpoint, **changes):
    """Why the model work of a one-checkpoint study fails, if it does. No analysis follows."""
    options = {"workers": cogex.Workers(part=(0, 1))}
    checkpoints = [{"name": "epoch0", **checkpoint}]
    return run(folder, options, checkpoints=checkpoints, **changes).failures.get("epoch0", "")


def test_another_path_or_tokenizer_is_refused_and_an_equal_one_is_checked_once(again):
    folder, loaded = again
    shutil.copytree(folder / "epoch1", folder / "other/epoch0")
    assert "weights" in check(folder, {"model": "./other/epoch0"})
    tok = tiny.tokenizer()
    tok.add_tokens(["Which is"])
    tok.save_pretrained(folder / "tokenizer")
    assert "other tokens" in check(folder, {"model": "./epoch0", "tokenizer": "./tokenizer"})
    loaded.clear()
    same = {"model": "./epoch0", "tokenizer": "./epoch1"}
    assert (check(folder, same), check(folder, same), loaded) == ("", "", ["epoch0"])
    (folder / "epoch1/templates").mkdir()
    (folder / "epoch1/templates/more.jinja").write_text("")
    assert (check(folder, same, strategies=[]), len(loaded)) == ("", 2)
    shutil.rmtree(folder / "study/cache")
    assert (check(folder, same, strategies=[]), len(loaded)) == ("", 3)


def test_a_chat_template_that_only_one_table_used_is_checked_when_that_table_is_wanted(again):
    folder, _ = again
    entry, plain = {"model": "./epoch3", "name": "tuned"}, STUDY["strategies"][0]

    def failure(*strategies):
        options = {"workers": cogex.Workers(part=(0, 1))}
        outcome = run(folder, options, checkpoints=[entry], chat=False, strategies=strategies)
        return outcome.failures.get("tuned", "")

    assert not failure(plain, plain | {"chat": True})
    tiny.tokenizer(chat=f"Hello. {tiny.CHAT}").save_pretrained(folder / "epoch3")
    assert not failure(plain)
    assert "other tokens for toy/answers/zero-shot_max-new-tokens-3_chat" in failure(
        plain, plain | {"chat": True}
    )


def test_an_adapter_whose_base_was_replaced_is_refused(again):
    folder, _ = again
    shutil.rmtree(folder / "study")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "epoch1")
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(folder / "lora", save_embedding_layers=False)
    assert not check(folder, {"model": "./lora"}, strategies=[])
    tiny.save(folder / "epoch1", seed=9)
    assert "weights" in check(folder, {"model": "./lora"}, strategies=[])


def test_a_folder_that_became_a_hub_name_or_cannot_be_loaded_is_said_to_be_unchecked(again, caplog):
    folder, loaded = again
    assert not check(folder, {"model": "someone/epoch0"})
    assert "could not be checked against someone/epoch0" in caplog.text
    assert not check(folder, {"model": "./epoch0", "tokenizer": "./gone"})
    assert "could not be checked against ./epoch0" in caplog.text
    assert not loaded


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """The tiny model as someone/tiny in an offline cache of the hub, and its files there."""
    repository, commit = tmp_path / "hub/models--someone--tiny", "a" * 40
    files = shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return files


def test_a_hub_model_s_tokenizer_is_checked_without_its_weights(hub, tmp_path, monkeypatch):
    planted.jsonl(tmp_path / "toy.jsonl", DATA)
    loaded, entry = watch_loads(monkeypatch), {"model": "someone/tiny"}
    assert not check(tmp_path, entry, strategies=[])
    shutil.rmtree(tmp_path / "study/cache")
    assert not check(tmp_path, entry, strategies=[])
    tiny.tokenizer(chat=f"Hello. {tiny.CHAT}").save_pretrained(tmp_path / "edited")
    assert "other tokens" in check(tmp_path, entry | {"tokenizer": "./edited"}, strategies=[])
    assert len(loaded) == 1
    tiny.save(tmp_path / "someone/tiny", seed=9, chat=tiny.CHAT)
    assert "weights" in check(tmp_path, entry, strategies=[])


def test_the_demo_trusts_only_a_store_that_it_has_checked(hub, tmp_path, monkeypatch):
    demo, few = importlib.import_module("cogex.study.demo"), DATA.questions[14:18]
    data = cogex.QuestionSet("everyday", few)
    monkeypatch.setattr(demo, "demo_questions", lambda: data)
    monkeypatch.setattr(demo, "write_report", lambda *args, **options: sys.exit())
    loaded = watch_loads(monkeypatch)
    for _ in range(2):
        with pytest.raises(SystemExit):
            cogex.demo(tmp_path / "own", model="someone/tiny")
    assert len(loaded) == 1
    other = tmp_path / "other/demo.zarr"
    cogex.extract_states("someone/tiny", data, other, pooling="mean")
    cogex.answer("someone/tiny", other, name="zero-shot", max_new_tokens=1)
    with pytest.raises(StoreMismatchError, match="pooling"):
        cogex.demo(other.parent, model="someone/tiny")


@pytest.mark.usefixtures("unrendered")
def test_mend_redoes_a_damaged_block(again):
    folder, _ = again
    shard = folder / "study/stores/epoch0.zarr/toy/hidden/c/0/0/0/0"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1])
    run(folder, {"mend": True}, checkpoints=CHECKPOINTS[:1])
    assert shard.read_bytes() == whole
