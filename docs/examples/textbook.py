"""Skip-gram with negative sampling, as textbooks give it.

python docs/examples/textbook.py ptb.train.txt monday bank
"""

import argparse
import gzip
import random
from collections import Counter

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize
from torch.nn.utils.rnn import pad_sequence

DIM, WINDOW, NEGATIVES, MIN_COUNT, BATCH = 100, 5, 5, 10, 512

parser = argparse.ArgumentParser()
parser.add_argument("corpus")
parser.add_argument("queries", nargs="+")
parser.add_argument("--sample", type=float, default=1e-4)
parser.add_argument("--epochs", type=int, default=5)
given = parser.parse_args()
random.seed(0)
torch.manual_seed(0)

with (gzip.open if given.corpus.endswith(".gz") else open)(given.corpus, "rt") as file:
    lines = [line.split() for line in file]
counts = Counter(word for line in lines for word in line)
words = [word for word, count in counts.most_common() if count >= MIN_COUNT]
ids = {word: number for number, word in enumerate(words)}
noise = torch.tensor([counts[word] ** 0.75 for word in words])
total = counts.total()
keep = {word: (given.sample * total / counts[word]) ** 0.5 for word in words}


def examples():
    """Each centre word with its context, after subsampling."""
    for line in lines:
        kept = [ids[word] for word in line if random.random() < keep.get(word, 0)]
        for at, centre in enumerate(kept):
            reach = random.randint(1, WINDOW)
            if context := kept[max(0, at - reach) : at] + kept[at + 1 : at + 1 + reach]:
                yield centre, torch.tensor(context)


inputs, outputs = nn.Embedding(len(words), DIM), nn.Embedding(len(words), DIM)
nn.init.uniform_(inputs.weight, -0.05, 0.05)
nn.init.zeros_(outputs.weight)
optimiser = torch.optim.Adam([inputs.weight, outputs.weight], lr=0.003)

for epoch in range(given.epochs):
    data, losses = list(examples()), []
    random.shuffle(data)
    for start in range(0, len(data), BATCH):
        centres, contexts = zip(*data[start : start + BATCH], strict=True)
        context = pad_sequence(list(contexts), batch_first=True, padding_value=-1)
        mask = context >= 0  # (batch, widest window)
        negatives = torch.multinomial(noise, context.numel() * NEGATIVES, replacement=True)
        # Each context word, then its own K negatives: (batch, widest window, 1 + K).
        targets = torch.cat([context.clamp(min=0)[..., None], negatives.view(*mask.shape, -1)], 2)
        scores = torch.einsum("bd,bwkd->bwk", inputs(torch.tensor(centres)), outputs(targets))
        labels = torch.zeros_like(scores)
        labels[..., 0] = 1
        loss = binary_cross_entropy_with_logits(
            scores, labels, mask[..., None].float(), reduction="sum"
        )
        loss = loss / mask.sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"epoch {epoch + 1}: loss {sum(losses) / len(losses):.3f}")

vectors = normalize(inputs.weight.detach())
for query in given.queries:
    nearest = (vectors @ vectors[ids[query]]).topk(6).indices[1:]
    print(f"{query}:", *(words[number] for number in nearest))
