# Billions of words of raw prose, on a cluster whose trainers may be preempted.
#   rayvec submit --address http://HEAD:8265 -- \
#       train s3://bucket/corpus --config cluster --output s3://bucket/runs/a
tokenizer: words
lowercase: true
phrases: 2
min_count: 20
max_vocab: 5000000

dim: 300
sample: 1.0e-5
epochs: 3
lr: 0.025

# Trainers, threads and shards are left to the cluster, so they follow nodes that come and go.
# Losing a shard costs all since the last checkpoint, so shards stay on nodes that are not
# preempted. deploy/rayjob-cpu.yaml gives its nodes this label.
shard_labels:
  market: on-demand
checkpoint_seconds: 600
wait_seconds: 600 # an autoscaler may need minutes to bring up the first nodes
