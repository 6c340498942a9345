"""The baseline: tuned plain loops on transformers. The peers share its batches."""

import numpy as np
import torch


def encode(tokenizer, texts):
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def batches(prompts, budget):
    """The prompts' numbers, sorted by length, in batches of at most `budget` padded tokens."""
    batch = []
    for i in np.argsort([len(prompt) for prompt in prompts], kind="stable"):
        if batch and (len(batch) + 1) * len(prompts[i]) > budget:
            yield batch
            batch = []
        batch.append(i)
    yield batch


@torch.no_grad()
def each_batch(prompts, budget, read):
    """Join `read(ids, last)`, (anything, prompt, ...), in the prompts' order.

    Padding on the right needs no mask, which lets attention take its causal kernel.
    """
    order, found = [], []
    for batch in batches(prompts, budget):
        rows = [torch.tensor(prompts[i]) for i in batch]
        last = (torch.arange(len(rows)), torch.tensor([len(row) - 1 for row in rows]))
        found.append(read(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), last))
        order += batch
    return torch.cat(found, dim=1).float().cpu().numpy()[:, np.argsort(order)]


def states(model, tokenizer, texts, budget):
    """Each block's output at the last token: (block, prompt, feature). The head does not run."""

    def read(ids, last):
        kept, last = [], tuple(index.to(model.device) for index in last)
        hooks = [
            block.register_forward_hook(lambda _, __, output: kept.append(output[last]))
            for block in model.model.layers
        ]
        model.model(ids.to(model.device), use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.stack(kept)

    return each_batch(encode(tokenizer, texts), budget, read)


def ablations(model, tokenizer, texts, budget, labels):
    """The labels' logits, (trial, prompt, label): the whole model's, then without each block."""
    blocks = model.model.layers

    def read(ids, last):
        logits = []
        for skipped in [None, *blocks]:
            model.model.layers = torch.nn.ModuleList(b for b in blocks if b is not skipped)
            state = model.model(ids.to(model.device), use_cache=False).last_hidden_state[last]
            logits.append(model.lm_head(state)[:, labels])
        model.model.layers = blocks
        return torch.stack(logits)

    return each_batch(encode(tokenizer, texts), budget, read)


def replies(model, tokenizer, texts, questions_a_call, **settings):
    """`generate`'s replies, without their stop tokens, each question's together."""
    prompts, said = encode(tokenizer, texts), []
    for start in range(0, len(prompts), questions_a_call):
        batch = {"input_ids": prompts[start : start + questions_a_call]}
        inputs = tokenizer.pad(batch, padding_side="left", return_tensors="pt").to(model.device)
        for row in model.generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :].tolist():
            stop = row.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in row else None
            said.append(tokenizer.decode(row[:stop], clean_up_tokenization_spaces=False))
    return said
