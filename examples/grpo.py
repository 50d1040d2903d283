"""GRPO with pipeloom.load: a tiny model learns to write digits, on two pipeline ranks.

python examples/grpo.py [KEY=VALUE]...
"""

import statistics
import sys

import pipeloom

SETTINGS = [
    "model.num_layers=2",
    "parallel.pp=2",
    "train.seq_len=128",
    "train.micro_batch_size=1",
    "optim.lr=1e-2",
    "optim.weight_decay=0",
]
PROMPTS = ["Count: ", "A number: "]
STEPS, GROUP, REPLY_TOKENS = 20, 16, 6


def reward(text: str) -> float:
    return sum(character in "0123456789" for character in text) / REPLY_TOKENS


def advantages(rewards: list[float]) -> list[float]:
    """Each reply against the others to the same prompt."""
    found = []
    for start in range(0, len(rewards), GROUP):
        group = rewards[start : start + GROUP]
        mean, deviation = statistics.mean(group), statistics.stdev(group)
        found += [(each - mean) / (deviation + 1e-4) for each in group]
    return found


with pipeloom.load([*SETTINGS, *sys.argv[1:]]) as trainer:
    prompts = [ids for ids in trainer.encode(PROMPTS) for _ in range(GROUP)]
    for step in range(STEPS):
        replies = trainer.generate(prompts, max_tokens=REPLY_TOKENS, temperature=1.0, seed=step)
        rewards = [reward(text) for text in trainer.decode(replies)]
        rows = [{"tokens": prompt + reply} for prompt, reply in zip(prompts, replies, strict=True)]
        # The loss is a plain sum, so this makes it the mean over the step's reply tokens.
        tokens = sum(map(len, replies))
        each = zip(rows, replies, advantages(rewards), trainer.logprobs(rows), strict=True)
        for row, reply, advantage, logprobs in each:
            in_prompt = len(logprobs) - len(reply)
            row["advantages"] = [0.0] * in_prompt + [advantage / tokens] * len(reply)
            row["logprobs"] = logprobs
        trainer.forward_backward(rows, loss="ppo")
        metrics = trainer.optim_step()
        print(f"step {metrics['step']}: reward {statistics.mean(rewards):.3f}")
    print(f"Saved {trainer.save()}")
