"""Time `extract_states` beside a tuned plain loop, and check that their states agree.

    python benchmarks/extraction.py DATA --limit train=120,test=200

The plain loop is transformers with prompts sorted by length, no output head, and results kept in
memory. cogex's time includes tokenising, its checks, and writing the states and the head. Neither
side's includes loading the model.
"""

import tempfile
import time

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cogex
from cogex.commands.data_options import data_options
from cogex.questions.templates import TEMPLATE_A, fill


@torch.no_grad()
def plain_loop(model, tokenizer, texts, batch_size):
    """(layer, prompt, feature). The last layer is after the final norm, as transformers has it."""
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    else:
        prompts = tokenizer(texts)["input_ids"]
    order = np.argsort([len(prompt) for prompt in prompts], kind="stable")
    found = []
    for start in range(0, len(order), batch_size):
        rows = [torch.tensor(prompts[i]) for i in order[start : start + batch_size]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        layers = model.base_model(ids, output_hidden_states=True, use_cache=False).hidden_states
        last = [len(row) - 1 for row in rows]
        found.append(torch.stack([h[range(len(rows)), last] for h in layers]).float().cpu())
    return torch.cat(found, dim=1).numpy()[:, np.argsort(order)]


@click.command(help=__doc__)
@click.argument("data", nargs=-1)
@click.option("--model", "model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--device", default="cpu")
@click.option("--batch-size", default=8, help="The plain loop's.")
@data_options
def main(data, model_name, device, batch_size, data_flags):
    (questions,) = data_flags.read(data)
    dtype = torch.float32 if device == "cpu" else "auto"
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    extract_states = cogex.extract_states
    texts = [fill(TEMPLATE_A, q, choice)[0] for q in questions.questions for choice in q.choices]
    plain_loop(model, tokenizer, texts[:batch_size], batch_size)

    with tempfile.TemporaryDirectory() as store:
        start = time.perf_counter()
        dataset = extract_states(model, questions, store, tokenizer=tokenizer)[questions.name]
        ours = time.perf_counter() - start
        hidden = dataset["hidden"].values
    start = time.perf_counter()
    expected = plain_loop(model, tokenizer, texts, batch_size)[:-1]
    theirs = time.perf_counter() - start

    found = hidden[:-1, ~np.isnan(hidden[0, :, :, 0])]
    error = (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
    click.echo(
        f"{len(questions.questions)} questions, {dataset.attrs['path']} path: cogex {ours:.1f} s, "
        f"plain loop {theirs:.1f} s, {theirs / ours:.2f}x; largest relative error {error:.1e}"
    )


if __name__ == "__main__":
    main()
