# As paper-words, on phrases (section 4 of the paper). The two passes have the thresholds 200 and
# 100, as in word2vec.c's demo-phrases.sh.
phrases: 2
phrase_threshold: 200
phrase_min_count: 5

architecture: skipgram
dim: 100
window: 5
min_count: 5
sample_rule: paper
sample: 1.0e-5
epochs: 3
lr: 0.025
