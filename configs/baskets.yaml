# Sets of items, whose order means nothing: baskets, playlists, all that a user likes.
# For sessions, --window all implies it.
#   rayvec train baskets.txt --config baskets --output runs/items
min_count: 1
sample: 0

architecture: cbow # an item is predicted from the rest of its basket, as `recommend` will ask
context: both
window: all
negative: 20
ns_exponent: 0.5

epochs: auto

holdout: 2000 # baskets, each of which gives up one item at random
