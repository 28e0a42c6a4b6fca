# A small stand-in, to see the whole report in seconds.
size: tiny
batch: [16, 64, 256, 1024]
