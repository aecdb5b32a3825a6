# A graph, from its edges: DeepWalk's uniform walks, with negative sampling. --edges implies it.
#   rayvec train edges.txt --config graph --output runs/nodes
# For walks that you have drawn yourself, add --no-edges.
edges: true # with 40 walks of 80 nodes from each node, by default
min_count: 1
sample: 0 # walks visit hubs often, and that is what they are for

dim: 128
window: 10
ns_exponent: 0.3
epochs: auto # one, unless dead ends leave the walks short
lr: 0.0125
