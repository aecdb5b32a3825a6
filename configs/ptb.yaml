# The Penn Treebank's training file (887,521 words), with the paper's settings for skip-gram.
#   rayvec train ptb.train.txt --config ptb --output runs/ptb
architecture: skipgram
loss: ns
dim: 100
window: 5
negative: 5
min_count: 5

# The paper's rule and threshold: a token stays with probability sqrt(t/f). On so small a corpus
# that keeps about a fifth of the tokens, so it takes many epochs, which are short.
sample_rule: paper
sample: 1.0e-5
epochs: 30
