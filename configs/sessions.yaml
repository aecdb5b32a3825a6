# Click sessions and purchase histories, for `rayvec recommend`.
#   rayvec train sessions.txt --config sessions --output runs/items
min_count: 1 # an item without a vector can never be recommended
sample: 0 # popular items are the likeliest answers, and no stop words

context: before # so v·u says what follows, and u·v what came before
window: 5
negative: 20
ns_exponent: 0.5

# Most items are seen a few times, and learn little in a few epochs. With thousands of events
# for each item, ten are enough.
epochs: 50
lr: 0.05

holdout: 2000 # sessions, to fit the ranking on, and to score it beside plain counts
