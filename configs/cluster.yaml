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
# Every node holds a shard, so that no link carries more than its part. When a node gets notice, its
# rows move to the others.
wait_seconds: 600 # an autoscaler may need minutes to bring up the first nodes
