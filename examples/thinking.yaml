# The study of a model that thinks, in docs/results.md. It needs no GPU.
#   cogex run examples/thinking.yaml -o thinking-study
title: What SmolLM3-3B knows before it thinks

# The model's own bfloat16 arithmetic halves the time on a CPU that has it, but blurs the probes of
# choices. With a GPU or more time, leave `precision` out.
checkpoints:
  - {name: SmolLM3-3B, model: HuggingFaceTB/SmolLM3-3B, precision: native}

# Without a network, put the benchmark's own files in a folder of its name beside this file.
datasets:
  - {data: arc-challenge, limit: {train: 60, validation: 0, test: 120}}

# Replies are sampled as the model's card advises.
strategies:
  - direct
  - likelihood
  - strategy: zero-shot
    name: no-thinking
    chat_option: {enable_thinking: false}
    temperature: 0.6
    top_p: 0.95

# The train split is asked too, so that probes can be fitted on its replies.
trace:
  - strategy: zero-shot
    name: thinking
    split: all
    temperature: 0.6
    top_p: 0.95
    max_new_tokens: 1024
