# The study of three sizes of one model, in docs/results.md. It needs no GPU.
#   cogex run examples/sizes.yaml -o sizes-study
title: What SmolLM2-Instruct knows and says, at three sizes

checkpoints:
  - {name: 135M, model: HuggingFaceTB/SmolLM2-135M-Instruct}
  - {name: 360M, model: HuggingFaceTB/SmolLM2-360M-Instruct}
  - {name: 1.7B, model: HuggingFaceTB/SmolLM2-1.7B-Instruct}

# Without a network, put the benchmark's own files in a folder of its name beside this file.
datasets:
  - {data: arc-easy, limit: {train: 150, validation: 0, test: 200}}

strategies:
  - zero-shot  # The paper's prompt and sampling.
  - direct
  - likelihood
  # This begins the reply and takes the likeliest label, so that no answer is unreadable.
  - {strategy: few-shot, prefill: "The answer is ", constrain: true, greedy: true}
