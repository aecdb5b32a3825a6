# text8 (17 million words on one line), with the settings of word2vec.c's demo-word.sh.
#   rayvec train text8.zip --config text8 --output runs/text8
architecture: cbow
loss: ns
dim: 200
window: 8
negative: 25
sample: 1.0e-4
min_count: 5
epochs: 15
lr: 0.05
