# A graph, from its edges: DeepWalk's settings.
#   rayvec train edges.txt --config graph --output runs/nodes
# For walks that you have drawn yourself, add --no-edges.
edges: true
walks: 40
walk_length: 80
min_count: 1
sample: 0

loss: hs
dim: 128
window: 10
epochs: 1
lr: 0.025
