# Skip-gram on words, as in section 3 of Mikolov et al. (2013). benchmarks/paper.py varies the
# method and the subsampling. The paper had a billion words and 300 dimensions; this is sized for a
# corpus like text8, with fewer dimensions and more passes.
architecture: skipgram
dim: 100
window: 5
min_count: 5
sample_rule: paper
sample: 1.0e-5
epochs: 3
lr: 0.025
