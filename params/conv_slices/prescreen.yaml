# Which configurations fit on a p150, with no card.
device: tt-mock
target: p150
