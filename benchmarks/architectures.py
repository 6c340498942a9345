"""Try every causal architecture of the installed transformers, tiny and with random weights.

    python benchmarks/architectures.py [MODEL_TYPE...]

Each one that can be built small, and that runs under plain transformers, is counted as right (its
states, stored head and greedy replies equal those of each prompt alone), refused, or wrong.
"""

import collections
import contextlib
import logging
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import cogex
from cogex.store.head import stored_head

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import planted
import tiny

_LARGEST = 40_000_000
_BLOCKS = 4
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
_SMALL = {
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    64: "hidden_size n_embd d_model emb_dim word_embed_proj_dim embedding_size "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width",
    48: "intermediate_size ffn_dim decoder_ffn_dim n_inner d_inner dff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size intermediate_size_mlp dense_intermediate_size dim_ff "
    "moe_shared_expert_intermediate_size",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim "
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size dim_head "
    "hidden_size_per_layer_input",
    12: "sliding_window attention_chunk_size window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts "
    "n_routed_experts moe_num_experts",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "attention_heads linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups first_k_dense_replace eos_token_id pad_token_id",
    0: "bos_token_id",
    0.1: "initializer_range init_std",
}
_SMALL = {key: value for value, keys in _SMALL.items() for key in keys.split()}
_SMALL |= dict.fromkeys(_DEPTHS.split(), _BLOCKS)
#: What a few architectures need beyond that, to be small and still consistent.
_EXTRA = {
    "bamba": {"mamba_n_heads": 8, "attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"mamba_n_heads": 8, "layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2},
    "mamba2": {"num_heads": 8},
}


def _shrunk(values, derive):
    """A config's values, made small. With `derive`, per-layer lists are left to be derived anew."""
    depth = next((values[key] for key in _DEPTHS.split() if key in values), None)
    small = {}
    for key, value in values.items():
        if key == "per_layer_config":
            continue
        if isinstance(value, dict) and key.endswith("config"):
            small[key] = _shrunk(value, derive)
        elif isinstance(value, list) and len(value) == depth:
            kinds = list({repr(item): item for item in value}.values())
            if not derive:
                small[key] = (kinds * _BLOCKS)[:_BLOCKS]
        elif key in _SMALL and (value is not None or key.startswith("num_")):
            small[key] = _SMALL[key]
        elif not derive or not isinstance(value, int) or isinstance(value, bool):
            small[key] = value
    return small


def build(kind):
    """A tiny model that plain transformers can run, or the reason that there is none."""
    reason = "too large"
    for derive, latent in ((False, False), (True, False), (False, True), (True, True)):
        try:
            values = _shrunk(transformers.AutoConfig.for_model(kind).to_dict(), derive)
            values |= _EXTRA.get(kind, {})
            if latent:  # Latent attention sizes its rotary part by head_dim.
                values |= {"head_dim": 8, "qk_head_dim": 16}
            values |= {"is_decoder": True} if "is_decoder" in values else {}
            del values["model_type"]
            config = transformers.AutoConfig.for_model(kind, **values)
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            if size < _LARGEST:
                model = tiny.randomised(config)
                with torch.no_grad():
                    if model(torch.arange(10, 110)[None]).logits.isfinite().all():
                        return model
                reason = "not finite"
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
    return reason


def judge(model):
    tok, data = tiny.tokenizer(), planted.questions(train=1, test=2, counts=(3, 2))
    with tempfile.TemporaryDirectory() as store:
        try:
            cogex.extract_states(model, data, store, tokenizer=tok)
            greedy = cogex.Sampling(greedy=True)
            tree = cogex.answer(
                model, store, tokenizer=tok, sampling=greedy, max_new_tokens=6, name="r"
            )
        except cogex.CogexError as error:
            return "refused", str(error).rpartition("will not run it: ")[2]
        errors = [tiny.states_error(tree["toy"], model, tok, data.questions)]
        run, head, remark = tree["toy/answers/r"], stored_head(tree), ""
        for i, prompt in enumerate(run["prompt"].values[:, 0]):
            ids, said = tiny.encode(tok, prompt), []
            errors.append(
                tiny.error(head(run["hidden"].values[-1, i]), tiny.plain_pass(model, ids)[1][-1])
            )
            # Without a cache, so that the reference shares nothing with either way of decoding.
            while len(said) < 6 and not set(said) & set(run.attrs["stop_tokens"]):
                said.append(int(tiny.plain_pass(model, ids + said)[1][-1].argmax()))
            said = [token for token in said if token not in run.attrs["stop_tokens"]]
            expected = tok.decode(said, clean_up_tokenization_spaces=False)
            reply = run["reply"].values[i, 0, 0]
            if reply != expected and reply != tiny.greedy_reply(model, tok, ids, 6):
                return "wrong", "a greedy reply differs"
            if reply != expected:
                remark = "; equals generate, whose cache disagrees with the plain pass"
        right = all(error < 1e-4 for error in errors)
        return (
            "right" if right else "wrong",
            f"{tree['toy'].attrs['path']}, error {max(errors):.0e}{remark}",
        )


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    counts = collections.Counter()
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with contextlib.redirect_stdout(sys.stderr):
            model = build(kind)
            try:
                verdict, note = ("not built", model) if isinstance(model, str) else judge(model)
            except Exception as error:
                traceback.print_exc()
                verdict, note = "crashed", f"{type(error).__name__}: {error}"
        counts[f"right ({note.partition(',')[0]})" if verdict == "right" else verdict] += 1
        print(f"{kind:28}{verdict:11}{' '.join(note.split())[:110]}", flush=True)
    counts.setdefault("wrong", 0)
    print(f"transformers {transformers.__version__}:", dict(sorted(counts.items())))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
