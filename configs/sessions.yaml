# Click sessions and purchase histories, for `rayvec recommend`. --group-by implies it.
#   rayvec train sessions.txt --config sessions --output runs/items
min_count: 1 # an item without a vector can never be recommended
sample: 0 # popular items are the likeliest answers, and no stop words

context: before # so v·u says what follows, and u·v what came before
window: 5
negative: 20
ns_exponent: 0.5

epochs: auto # 50 for a small log, whose items are mostly seen a few times; 5 for a huge one

holdout: 2000 # sessions, to fit the ranking on, and to score it beside plain counts
