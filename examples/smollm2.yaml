# The study in docs/results.md: a base model and its instruction-tuned version. It needs no GPU.
#   cogex run examples/smollm2.yaml -o smollm2-study
title: SmolLM2-360M before and after instruction tuning

# The base model has no chat template, so both get plain prompts.
checkpoints:
  - {name: base, model: HuggingFaceTB/SmolLM2-360M, phase: pretraining}
  - {name: instruct, model: HuggingFaceTB/SmolLM2-360M-Instruct, phase: SFT and DPO}

# Without a network, put each benchmark's own files in a folder of its name beside this file.
datasets:
  - {data: arc-easy, limit: {train: 300, validation: 0, test: 200}}
  - {data: openbookqa, limit: {train: 300, validation: 0, test: 200}}

strategies:
  - zero-shot
  - likelihood
  - {strategy: zero-shot, chat: true, checkpoints: instruct}  # As it was tuned to be asked.
  - {strategy: few-shot, datasets: arc-easy}
  - {strategy: verdict, datasets: arc-easy}
  - {strategy: magic, datasets: arc-easy}
  - {strategy: repeated, datasets: arc-easy}

ablations:
  - {drop: each, limit: 40, datasets: arc-easy}
