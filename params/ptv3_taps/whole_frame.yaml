# Every point in range. Ranking takes about half of the time, so it is off.
crop: 0
rank: false
